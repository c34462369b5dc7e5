//! The options of `optimize`, declared once for the command line, Rust and Python.

use std::io::Write;

use itertools::Itertools;
use onnxforge_passes::{Findings, Interface, Level, Pipeline, Target};
use serde::Deserialize;

use crate::report::format::Escaped;

/// The options of `optimize`, which `quantize` takes too.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Optimization"))]
#[serde(default, deny_unknown_fields)]
pub struct OptimizeOptions {
    /// 0 cleans up; 1 also fuses attention, norms, GELU and rotary embeddings; 2 also merges
    /// adjacent operators; 99 is the highest [default: the value that an earlier run recorded, or else 2]
    #[cfg_attr(feature = "cli", arg(long))]
    pub level: Option<Level>,
    /// `ort` for ONNX Runtime 1.23 and later on a CPU, or `onnx` for standard operators only
    /// [default: the value that an earlier run recorded, or else ort]
    #[cfg_attr(feature = "cli", arg(long))]
    pub target: Option<Target>,
    /// Convert the standard operators to this opset [default: the value that an earlier run
    /// recorded; or else at least 18, and 21 or 23 for dynamic int8 with --target ort]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub opset: Option<i64>,
    /// Fix an input's shape, as in input_ids=1x128
    #[cfg_attr(feature = "cli", arg(long, value_name = "INPUT=SHAPE", value_parser = parse_named_shape))]
    pub shape: Vec<(String, Vec<i64>)>,
    /// Fix a named dimension, as in batch_size=1
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME=SIZE", value_parser = parse_named_size))]
    pub dim: Vec<(String, i64)>,
    /// Make constants of initializers that are also inputs, so that they can be folded and quantized
    #[cfg_attr(feature = "cli", arg(long))]
    pub freeze_inputs: bool,
    /// Run only these passes; `onnxforge passes` lists them
    #[cfg_attr(feature = "cli", arg(long, value_name = "A,B,C", value_delimiter = ','))]
    pub passes: Option<Vec<String>>,
    /// Skip a pass
    #[cfg_attr(feature = "cli", arg(long, value_name = "PASS", value_delimiter = ','))]
    pub skip_pass: Vec<String>,
    /// Print the graph to standard error after each run of this pass
    #[cfg_attr(feature = "cli", arg(long, value_name = "PASS", value_delimiter = ','))]
    pub dump_after: Vec<String>,
    /// Stop optimizing after this many rewrites, to bisect a wrong result
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub max_rewrites: Option<usize>,
}

#[cfg(feature = "cli")]
fn parse_named_shape(text: &str) -> Result<(String, Vec<i64>), String> {
    let (name, sizes) =
        text.rsplit_once('=').ok_or("expected INPUT=SHAPE, as in input_ids=1x128")?;
    let sizes =
        sizes.split('x').map(|size| size.parse().map_err(|_| format!("{size:?} is not a size")));
    Ok((name.to_owned(), sizes.collect::<Result<_, _>>()?))
}

#[cfg(feature = "cli")]
fn parse_named_size(text: &str) -> Result<(String, i64), String> {
    let parts =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parts.ok_or_else(|| "expected NAME=SIZE, as in batch_size=1".to_owned())
}

fn print_dump(pass: &str, graph: &str) {
    let lines = graph.lines().map(Escaped).join("\n");
    // A failure to write to standard error cannot be reported anywhere.
    let _ = writeln!(std::io::stderr(), "# after {pass}\n{lines}");
}

impl OptimizeOptions {
    /// Fails if `dump_after` names no optional pass, and no pass that has run.
    pub(super) fn check_dumped_passes(&self, findings: &Findings) -> onnxforge_ir::Result<()> {
        let completed = findings.timings.iter().map(|timing| timing.pass.as_str());
        let known = completed
            .chain(Pipeline::passes().map(|(name, ..)| name as &str))
            .unique()
            .collect_vec();
        match self.dump_after.iter().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(onnxforge_ir::Error::Usage(format!(
                "--dump-after: there is no pass {name:?}; there are {}",
                known.join(", ")
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn build_pipeline(&self) -> Pipeline {
        let interface = Interface {
            shapes: self.shape.clone(),
            dims: self.dim.clone(),
            freeze_inputs: self.freeze_inputs,
        };
        let pipeline = Pipeline::default().level(self.level).target(self.target).opset(self.opset);
        let pipeline = pipeline.interface(interface).skip(&self.skip_pass);
        let pipeline =
            pipeline.max_rewrites(self.max_rewrites).dump_after(&self.dump_after, print_dump);
        match &self.passes {
            Some(passes) => pipeline.only(passes.iter().filter(|name| !name.is_empty())),
            None => pipeline,
        }
    }
}
