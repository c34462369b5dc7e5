//! One self-contained HTML page, without scripts. `maud` escapes every interpolated value.

use std::path::Path;

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use onnxforge_ir::{Error, Model, Result};

use super::format::{ByteSize, Escaped};
use super::{LayerSize, Report};
use crate::files::{DirectoryListing, OverwritePolicy, has_extension};
use crate::source::Source;
use crate::verify::{Output, Verification};

/// The page for the `reports` of one run, and for standalone `verifications` with their titles.
pub fn render_html(reports: &[Report], verifications: &[(String, Verification)]) -> String {
    let standalone = verifications.iter().map(|(title, verification)| {
        html! { h1 { (Escaped(title)) } (render_verification(verification)) }
    });
    render_page(html! {
        @for (index, section) in reports.iter().map(render_report).chain(standalone).enumerate() {
            @if index > 0 { hr; }
            (section)
        }
    })
}

/// Fails unless `--report` names an HTML file that is no part of the `models`.
pub(crate) fn check_html_path(path: Option<&Path>, models: &[&Path]) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    if !has_extension(path, "html") && !has_extension(path, "htm") {
        return Err(Error::Usage(format!(
            "--report writes HTML, but {} does not end in .html",
            path.display()
        )));
    }
    let mut policy = OverwritePolicy::default();
    for model in models.iter().filter(|_| path.exists()) {
        let model = &Source::resolve(model, None)?.path;
        match model.is_dir() {
            true => policy.add_inputs(DirectoryListing::read(model, None)?.model_files),
            false => policy.add_inputs(Model::load(model)?.source_paths()),
        }
    }
    policy.check_file(path)
}

pub(crate) fn render_page(body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            title { "onnxforge report" }
            style { (PreEscaped(include_str!("page.css"))) }
            (body)
        }
    };
    page.into_string()
}

pub(crate) fn render_table<T>(
    headings: &[&str],
    rows: impl IntoIterator<Item = T>,
    render_cells: impl Fn(T) -> Markup,
) -> Markup {
    html! {
        div.scroll {
            table {
                tr { @for heading in headings { th { (heading) } } }
                @for row in rows { tr { (render_cells(row)) } }
            }
        }
    }
}

fn render_bar(class: &str, fraction: f64) -> Markup {
    let style = format!("width:{:.1}%", (fraction * 100.0).clamp(0.5, 100.0));
    html! { div.bar.(class) style=(style) {} }
}

fn render_report(report: &Report) -> Markup {
    let findings = &report.findings;
    let paths = report.input.iter().chain(&report.output);
    let title = paths.map(|path| path.file_name().unwrap_or_default().display()).join(" → ");
    let size_after =
        report.bytes_after.map_or("not saved".into(), |size| ByteSize(size).to_string());
    let summary = [
        ("size", format!("{} → {size_after}", ByteSize(report.bytes_before))),
        ("nodes", format!("{} → {}", findings.nodes_before, findings.nodes_after)),
        ("time", format!("{:.2} s", report.seconds)),
        (
            "options",
            format!(
                "level {}, {}, opset {}",
                findings.level, findings.target, findings.opset_after
            ),
        ),
    ];
    let (leading_note, notes) = report.split_notes();
    let notes = notes.map(|note| ("note", note.clone()));
    let lines = report.headlines().into_iter().chain(report.format_storage(true)).chain(notes);
    html! {
        h1 { (Escaped(title)) }
        @if let Some(note) = leading_note { p { b { (note) } } }
        dl { @for (name, value) in summary { div { dt { (name) } dd { (value) } } } }
        h2 { "Changes" }
        (render_table(&[], lines, |(heading, line)| html! {
            td { (heading) } td { (Escaped(line)) }
        }))
        h2 { "Skipped nodes" }
        @if findings.left.is_empty() {
            p { "None." }
        } @else {
            (render_table(&["Kind", "Reason", "Action", "Nodes"], &findings.left, |group| html! {
                td { (Escaped(&group.what)) }
                td { (Escaped(&group.reason)) }
                td { @if group.is_actionable { "possible" } @else { "not needed" } }
                td { details {
                    summary { (group.names.len()) }
                    @for name in &group.names { (Escaped(name)) br; }
                } }
            }))
        }
        @if let Some(verification) = &report.verification { (render_verification(verification)) }
        h2 { "Size by layer" }
        (render_layer_sizes(&report.layers))
    }
}

fn render_layer_sizes(layers: &[LayerSize]) -> Markup {
    let sizes = layers.iter().flat_map(|layer| [layer.bytes_before, layer.bytes_after]);
    let max_size = sizes.fold(1, u64::max) as f64;
    let sorted = layers.iter().sorted_by_key(|layer| std::cmp::Reverse(layer.bytes_before));
    render_table(&["Layer", "Before", "After", ""], sorted, |layer| {
        html! {
            td { @if layer.name.is_empty() { "all small weights" } @else { (Escaped(&layer.name)) } }
            td { (ByteSize(layer.bytes_before)) }
            td { (ByteSize(layer.bytes_after)) }
            td {
                (render_bar("before", layer.bytes_before as f64 / max_size))
                (render_bar("after", layer.bytes_after as f64 / max_size))
            }
        }
    })
}

fn render_outputs(outputs: &[Output]) -> Markup {
    let headings = ["Output", "Relative error", "Cosine", "KL", "Top-1", "Outcome"];
    render_table(&headings, outputs, |output| {
        html! {
            td { (Escaped(&output.name)) }
            @for figure in output.format_figures() { td { (figure) } }
            td { (output.outcome) }
        }
    })
}

fn render_verification(verification: &Verification) -> Markup {
    let (label, verdict) = verification.split_verdict();
    let layer_headings = ["Node", "Operator", "Relative error", "1e-7 to 1, logarithmic"];
    html! {
        h2 { "Verification" }
        p.(verification.outcome) { b { (label) } ": " (Escaped(verdict)) "." }
        @if let Some(layer) = &verification.first_divergence {
            p { "The first difference is at " (Escaped(&layer.op)) " node " b { (Escaped(&layer.node)) } "." }
        }
        @for note in &verification.notes { p { (Escaped(note)) } }
        (render_outputs(&verification.outputs))
        @if let Some(with_kernels) = &verification.with_kernels {
            p { "Those are the results of the function bodies. With onnxforge's kernels:" }
            (render_outputs(&with_kernels.outputs))
        }
        @if !verification.layers.is_empty() {
            h2 { "Error by layer" }
            (render_table(&layer_headings, &verification.layers, |layer| html! {
                td { (Escaped(&layer.node)) }
                td { (Escaped(&layer.op)) }
                td { (format!("{:.2e}", layer.relative_error)) }
                td { (render_bar("error", (layer.relative_error.log10() + 7.0) / 7.0)) }
            }))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let name = "<script>\"\u{202e}".to_owned();
        let report = Report {
            input: Some(name.clone().into()),
            notes: vec![name.clone()],
            layers: vec![LayerSize { name, bytes_before: 2, bytes_after: 1 }],
            ..Report::default()
        };
        let page = render_html(&[report], &[]);
        assert!(!page.contains("<script"));
        assert_eq!(page.matches("&lt;script&gt;&quot;\\u{202e}").count(), 3);
    }
}
