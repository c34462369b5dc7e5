//! Reports for a terminal. `{:#}` also lists the nodes.

use std::fmt::{self, Display};

use itertools::Itertools;
use onnxforge_passes::Category;

use super::format::{ByteSize, Count, Escaped};
use super::{FolderReport, NOTHING_QUANTIZED, Report};

fn format_size_change(before: u64, after: u64) -> String {
    format!(
        "{} -> {} ({:.0}%)",
        ByteSize(before),
        ByteSize(after),
        after as f64 * 100.0 / before.max(1) as f64
    )
}

impl Report {
    pub(crate) fn has_quantized(&self) -> bool {
        self.findings.changes.iter().any(|change| change.category == Category::Quantization)
    }

    /// The note that precedes the report, if there is one, and the other notes.
    pub(super) fn split_notes(&self) -> (Option<&String>, impl Iterator<Item = &String>) {
        let is_leading = |note: &&String| *note == NOTHING_QUANTIZED;
        (
            self.notes.iter().find(is_leading),
            self.notes.iter().filter(move |note| !is_leading(note)),
        )
    }

    /// The parts of the file, and the weights that stay in float.
    pub(super) fn format_storage(&self, is_verbose: bool) -> Vec<(&'static str, String)> {
        self.storage
            .iter()
            .flat_map(|storage| storage.format_lines(self.bytes_after, is_verbose))
            .collect()
    }

    /// One line for each category of changes that is worth reporting, with its heading.
    pub(super) fn headlines(&self) -> Vec<(&'static str, String)> {
        const HEADINGS: [(Category, &str); 4] = [
            (Category::Change, "changed"),
            (Category::Fusion, "fused"),
            (Category::Merge, "merged"),
            (Category::Quantization, "quantized"),
        ];
        let format_line = |(category, heading)| {
            let changes = self.findings.changes.iter().filter(|change| change.category == category);
            let line = changes.map(|change| format!("{} {}", change.count, change.what)).join(", ");
            (!line.is_empty()).then_some((heading, line))
        };
        HEADINGS.into_iter().filter_map(format_line).collect()
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (findings, is_verbose) = (&self.findings, f.alternate());
        let files = [&self.input, &self.output]
            .into_iter()
            .flatten()
            .map(|path| Escaped(path.display()))
            .join(" -> ");
        let options =
            format!("level {}, target {}, {:.2} s", findings.level, findings.target, self.seconds);
        let (leading_note, mut notes) = self.split_notes();
        leading_note.map_or(Ok(()), |note| writeln!(f, "{note}"))?;
        writeln!(f, "{}", format!("{files} ({options})").trim_start())?;
        let mut line =
            |heading: &str, text: &dyn Display| writeln!(f, "  {heading:10} {}", Escaped(text));
        if let Some(after) = self.bytes_after {
            line("size", &format_size_change(self.bytes_before, after))?;
        }
        if let Some(data) = &self.data_file {
            line("weights", &data.display())?;
        }
        self.replaced.iter().try_for_each(|path| line("replaced", &path.display()))?;
        line("nodes", &format!("{} -> {}", findings.nodes_before, findings.nodes_after))?;
        if findings.opset_before != findings.opset_after {
            line(
                "opset",
                &format!("raised from {} to {}", findings.opset_before, findings.opset_after),
            )?;
        }
        self.headlines().iter().try_for_each(|(heading, text)| line(heading, text))?;
        self.format_storage(is_verbose)
            .iter()
            .try_for_each(|(heading, text)| line(heading, text))?;
        if !self.kept_in_float.is_empty() {
            line(
                "in float",
                &format!(
                    "--max-error chose {}; the most sensitive is {:?}",
                    Count(self.kept_in_float.len(), "weight"),
                    self.kept_in_float[0]
                ),
            )?;
        }
        for (index, left) in findings.left.iter().enumerate() {
            let example = left.names.first().filter(|name| !is_verbose && !name.is_empty());
            let example = example
                .map(|name| {
                    format!(" ({}{name})", if left.names.len() > 1 { "first: " } else { "" })
                })
                .unwrap_or_default();
            let action = if left.is_actionable { "action possible" } else { "no action needed" };
            line(
                if index == 0 { "skipped" } else { "" },
                &format!("{} {}: {}{example} [{action}]", left.names.len(), left.what, left.reason),
            )?;
            left.names
                .iter()
                .filter(|_| is_verbose)
                .try_for_each(|name| line("", &format!("  {name}")))?;
        }
        notes.try_for_each(|note| line("note", note))?;
        self.verification.as_ref().map_or(Ok(()), |verification| verification.fmt(f))
    }
}

impl Display for FolderReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for report in &self.models {
            report.fmt(f)?;
            writeln!(f)?;
        }
        let (before, after) = self.models.iter().fold((0, 0), |(before, after), report| {
            (before + report.bytes_before, after + report.bytes_after.unwrap_or(0))
        });
        writeln!(
            f,
            "{}: {}",
            Count(self.models.len(), "graph"),
            format_size_change(before, after)
        )?;
        if !self.copied.is_empty() {
            let (count, total) = (self.copied.len(), ByteSize(after + self.other_bytes));
            writeln!(f, "{} copied; {total} written in all", Count(count, "other file"))?;
        }
        let lists = [
            (&self.generated, "config", "written for the layout"),
            (&self.omitted, "file", "left out (other forms of the same weights)"),
            (&self.replaced, "existing file", "replaced"),
            (&self.skipped, "earlier output", "skipped"),
            (&self.ignored, "file", "not copied (hidden, or part of an earlier output)"),
        ];
        for (paths, noun, action) in lists.into_iter().filter(|(paths, ..)| !paths.is_empty()) {
            let names = paths.iter().map(|path| Escaped(path.display())).join(", ");
            writeln!(f, "{} {action}: {names}", Count(paths.len(), noun))?;
        }
        if !self.failures.is_empty() {
            writeln!(f, "{} failed", Count(self.failures.len(), "file"))?;
        }
        Ok(())
    }
}
