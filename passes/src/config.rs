//! The options of one pipeline run. Passes read them and never change them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::workarounds::{Runtime, Workaround};

/// How far to optimize. No level changes a result beyond float rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub enum Level {
    /// 0: clean up, and record types and shapes.
    Clean,
    /// 1: also fuse attention, normalizations, activations and rotary embeddings.
    Fuse,
    /// 2: also merge adjacent operators.
    #[default]
    Merge,
}

/// Receives the name of the current step, and how many of how many units are done. Returns false to
/// cancel the run.
pub type Observer = dyn Fn(&str, u64, u64) -> bool + Send + Sync;

/// Receives the name of a pass, and the graph after it as text.
pub type DumpSink = dyn Fn(&str, &str) + Send + Sync;

/// What the stages before lowering may assume about the backend.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// Whether it has the `com.microsoft` operators, and so each fused operator at any opset.
    pub has_contrib_operators: bool,
    /// Whether our kernels may run its int8 layers. They read weights as `[N, K]`, and take the two
    /// weights of a gated unit as one.
    pub has_kernels: bool,
    /// The runtimes whose defects its output works around.
    pub runtimes: &'static [Runtime],
}

pub(crate) struct Config<'a> {
    pub level: Level,
    pub capabilities: Capabilities,
    /// The opset that the user chose, if any.
    pub opset: Option<i64>,
    /// Names of the passes that do not run.
    pub skipped_passes: Vec<String>,
    /// The number of rewrites after which optional passes stop.
    pub max_rewrites: Option<usize>,
    /// The passes after which the graph is dumped, and where to.
    pub dump: Option<(&'a [String], &'a DumpSink)>,
    pub observer: Option<&'a Observer>,
}

impl Config<'_> {
    pub fn needs(&self, workaround: &Workaround) -> bool {
        self.capabilities.runtimes.contains(&workaround.runtime)
    }

    /// Whether a fused operator that the standard has from opset `since` can be written at `opset`.
    pub fn has_fused_operator(&self, opset: i64, since: i64) -> bool {
        self.capabilities.has_contrib_operators || opset >= since
    }
}

impl From<Level> for u8 {
    fn from(level: Level) -> u8 {
        level as u8
    }
}

impl TryFrom<u8> for Level {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "0" => Ok(Self::Clean),
            "1" => Ok(Self::Fuse),
            "2" | "99" => Ok(Self::Merge),
            _ => Err("the levels are 0, 1, 2, and 99 for the highest".into()),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        u8::from(*self).fmt(f)
    }
}
