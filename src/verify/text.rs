//! A verification as text for a terminal.

use std::fmt;

use itertools::Itertools;

use super::{Outcome, Output, Verification};
use crate::report::format::{Count, Escaped};

/// A decoder has dozens of outputs; the first and the worst fit on a screen.
const MAX_LISTED_OUTPUTS: usize = 4;

impl Verification {
    fn write_outputs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_verbose = f.alternate();
        let listed =
            if is_verbose { self.outputs.iter().collect() } else { self.select_listed_outputs() };
        let names = listed.iter().map(|output| Escaped(&output.name).to_string()).collect_vec();
        let width = names.iter().map(|name| name.chars().count()).fold(6, usize::max).min(60);
        let format_row = |name: &str, [error, cosine, kl, top1]: [String; 4]| {
            format!("  {name:width$}  {error:>10}  {cosine:>9}  {kl:>8}  {top1:>6}")
                .trim_end()
                .to_owned()
        };
        if !listed.is_empty() {
            writeln!(
                f,
                "{}",
                format_row("output", ["rel. error", "cosine", "KL", "top-1"].map(Into::into))
            )?;
        }
        for (name, output) in names.iter().zip(&listed) {
            let marker =
                if output.passed { String::new() } else { format!("  <- {}", output.outcome) };
            writeln!(f, "{}{marker}", format_row(name, output.format_figures()))?;
        }
        if listed.len() < self.outputs.len() {
            let count = Count(self.outputs.len() - listed.len(), "more output");
            writeln!(f, "  and {count} with smaller errors; -v lists all")?;
        }
        Ok(())
    }

    fn select_listed_outputs(&self) -> Vec<&Output> {
        let others = self.outputs.iter().skip(1);
        let others = others
            .sorted_by(|a, b| b.outcome.cmp(&a.outcome).then(b.severity.total_cmp(&a.severity)));
        self.outputs.first().into_iter().chain(others).take(MAX_LISTED_OUTPUTS).collect()
    }

    /// The outcome in capitals, and the verdict without a repetition of it.
    pub(crate) fn split_verdict(&self) -> (String, &str) {
        let label = self.outcome.to_string();
        let rest = self.verdict.strip_prefix(&label).and_then(|rest| rest.strip_prefix(": "));
        (label.to_uppercase(), rest.unwrap_or(&self.verdict))
    }
}

impl Output {
    /// The relative error, cosine, KL divergence and top-1 agreement.
    pub(crate) fn format_figures(&self) -> [String; 4] {
        let difference = &self.difference;
        if self.outcome == Outcome::Inconclusive {
            return Default::default();
        }
        [
            format!("{:.2e}", difference.relative_error),
            format!("{:.6}", difference.cosine),
            difference.kl.map(|kl| format!("{kl:.2e}")).unwrap_or_default(),
            difference.top1.map(|rate| format!("{:.1}%", rate * 100.0)).unwrap_or_default(),
        ]
    }
}

/// `{:#}` lists every output and run.
impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_verbose = f.alternate();
        match self.with_kernels.as_ref().filter(|_| !self.outputs.is_empty()) {
            Some(with_kernels) => {
                writeln!(f, "  with the function bodies (any ONNX Runtime):")?;
                self.write_outputs(f)?;
                writeln!(f, "  with onnxforge's kernels:")?;
                with_kernels.write_outputs(f)?;
            }
            None => self.write_outputs(f)?,
        }
        let runs = self.runs.iter().filter(|_| is_verbose).map(|run| format!("run: {run}"));
        for line in runs.chain(self.notes.iter().map(|note| format!("note: {note}"))) {
            writeln!(f, "  {}", Escaped(&line))?;
        }
        let (label, verdict) = self.split_verdict();
        writeln!(f, "{label}: {}.", Escaped(verdict))?;
        self.first_divergence.as_ref().map_or(Ok(()), |layer| {
            writeln!(
                f,
                "The first difference is at {} node {:?}, with a relative error of {:.2e}.",
                Escaped(&layer.op),
                layer.node,
                layer.relative_error
            )
        })
    }
}
