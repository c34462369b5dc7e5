//! Decides which kernels replace their function bodies on this CPU.

use std::env::{self, VarError};

use crate::Isa;
use crate::error::{Error, Result, bail};

/// The kernels that the library registers. All but the int8 Linear are always among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// What the kernels run on.
    pub isa: Isa,
    /// Whether the int8 Linear is registered.
    pub has_int8_linear: bool,
}

impl Selection {
    /// Follows `ONNXFORGE_ISA` if it is set, and otherwise the CPU. `None` means no kernels.
    pub fn detect() -> Result<Option<Self>> {
        match env::var("ONNXFORGE_ISA").as_deref() {
            Err(VarError::NotPresent) | Ok("") => Ok(Self::select_default()),
            Err(error) => bail!("ONNXFORGE_ISA: {error}"),
            Ok("none") => Ok(None),
            Ok(name) => (name.parse::<Isa>())
                .and_then(|isa| {
                    isa.check_support().map(|()| Some(Self { isa, has_int8_linear: true }))
                })
                .map_err(|error| Error(format!("ONNXFORGE_ISA: {error}"))),
        }
    }

    /// The VNNI paths have not run on real hardware, so they are never the default. Where the stock
    /// int8 GEMM has wider instructions than AVX2, it keeps the int8 Linear.
    fn select_default() -> Option<Self> {
        Isa::Avx2.check_support().ok()?;
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avxvnni") || is_x86_feature_detected!("avx512bw") {
            return Some(Self { isa: Isa::Avx2, has_int8_linear: false });
        }
        Some(Self { isa: Isa::Avx2, has_int8_linear: true })
    }
}
