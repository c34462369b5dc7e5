//! The instruction sets, and dispatch to their implementations of [`Simd`](crate::simd::Simd).

use std::str::FromStr;

use crate::error::{Error, Result, bail};

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX2 and FMA.
    Avx2,
    /// AVX2, FMA and AVX-VNNI.
    AvxVnni,
    /// AVX-512 F, BW and VNNI.
    Avx512Vnni,
    /// 16 lanes in scalar code, which tests the algorithms at AVX-512's width on any CPU.
    #[cfg(test)]
    Emulated,
}

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, or returns an error if the CPU lacks it.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 if let Some($simd) = $crate::simd::Avx2::<false>::detect() => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::AvxVnni if let Some($simd) = $crate::simd::Avx2::<true>::detect() => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512Vnni if let Some($simd) = $crate::simd::Avx512::detect() => $body,
            #[cfg(test)]
            $crate::Isa::Emulated if let Some($simd) = $crate::simd::Emulated::detect() => $body,
            isa => Err($crate::Error(format!("this CPU does not support {}", isa.get_name()))),
        }
    };
}

pub(crate) use dispatch;

impl Isa {
    /// Every instruction set, whether or not this CPU supports it.
    pub const ALL: [Self; 3] = [Self::Avx2, Self::AvxVnni, Self::Avx512Vnni];

    /// The name that `ONNXFORGE_ISA` takes.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512Vnni => "avx512vnni",
            #[cfg(test)]
            Self::Emulated => "emulated",
        }
    }

    /// Fails if this CPU lacks the instruction set.
    pub fn check_support(self) -> Result<()> {
        dispatch!(self, |_simd| Ok(()))
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|isa| isa.get_name() == name) {
            Some(isa) => Ok(isa),
            None => bail!("{name:?} is not one of {:?}", Self::ALL.map(Self::get_name)),
        }
    }
}
