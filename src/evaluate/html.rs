//! An evaluation as an HTML page, with a plot of quality against size.

use std::path::Path;

use itertools::Itertools;
use maud::{Markup, html};
use onnxforge_ir::{Result, write_atomically};

use super::{Evaluation, ModelQuality};
use crate::report::format::{ByteSize, Escaped};
use crate::report::html::{check_html_path, render_page, render_table};

/// The plot area, in the units of the view box.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 680.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 300.0;
const TICK_COUNT: usize = 5;

impl Evaluation {
    /// Writes a self-contained page, as `--report` does. The name must end in `.html`.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        check_html_path(Some(path.as_ref()), &[])?;
        write_atomically(path.as_ref(), self.render_html().as_bytes(), None)
    }

    fn render_html(&self) -> String {
        let (headings, rows) = self.format_table();
        render_page(html! {
            h1 { "Evaluation" }
            p { (self.format_summary()) }
            (render_table(&headings, rows, |row| html! { @for cell in row { td { (cell) } } }))
            @for note in &self.notes { p { (Escaped(note)) } }
            (self.render_plot())
            @for (index, prompt) in self.prompts.iter().enumerate() {
                h2 { (Escaped(prompt)) " …" }
                (render_table(&[], self.iter_continuations(index), |(path, text)| html! {
                    td { (Escaped(path)) } td { (Escaped(text)) }
                }))
            }
        })
    }

    fn render_plot(&self) -> Markup {
        let label = if self.models.iter().any(|model| model.cosine.is_some()) {
            "1 − cosine"
        } else {
            "KL divergence"
        };
        let get_error =
            |model: &ModelQuality| model.kl_divergence.or(model.cosine.map(|cosine| 1.0 - cosine));
        let points = self
            .models
            .iter()
            .filter_map(|model| Some((model, get_error(model).filter(|x| x.is_finite())?)));
        let points = points.collect_vec();
        let max_size = 1.1 * points.iter().map(|(model, _)| model.bytes as f64).fold(1.0, f64::max);
        let max_error = 1.1 * points.iter().map(|(_, error)| *error).fold(1e-6, f64::max);
        let get_x = |fraction: f64| (LEFT + fraction * (RIGHT - LEFT)).round();
        let get_y = |fraction: f64| (BOTTOM - fraction * (BOTTOM - TOP)).round();
        html! {
            h2 { (label) " against size" }
            svg viewBox="0 0 720 330" role="img" aria-label=(label) fill="currentColor" font-size="11" {
                @for fraction in (0..=TICK_COUNT).map(|tick| tick as f64 / TICK_COUNT as f64) {
                    line x1=(LEFT) x2=(RIGHT) y1=(get_y(fraction)) y2=(get_y(fraction)) stroke="#8884" {}
                    text x=(LEFT - 8.0) y=(get_y(fraction) + 4.0) text-anchor="end" { (format!("{:.1e}", fraction * max_error)) }
                    text x=(get_x(fraction)) y=(BOTTOM + 20.0) text-anchor="middle" { (ByteSize((fraction * max_size) as u64)) }
                }
                @for (model, error) in points {
                    @let (size, y) = (model.bytes as f64 / max_size, get_y(error / max_error));
                    circle cx=(get_x(size)) cy=(y) r="4" fill="#2474d2" {}
                    text x=(get_x(size)) y=(y - 8.0) text-anchor=(if size > 0.5 { "end" } else { "start" }) { (Escaped(&model.path)) }
                }
            }
        }
    }
}
