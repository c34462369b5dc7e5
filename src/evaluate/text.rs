//! An evaluation as a table.

use std::fmt::{self, Display};

use itertools::Itertools;

use super::{Evaluation, ModelQuality, Task};
use crate::report::format::{ByteSize, Count, Escaped};

/// A heading, and the cell of a model if the figure applies.
type Column = (&'static str, fn(&ModelQuality) -> Option<String>);

const COLUMNS: [Column; 10] = [
    ("model", |model| Some(Escaped(&model.path).to_string())),
    ("size", |model| Some(ByteSize(model.bytes).to_string())),
    ("tokens/s", |model| Some(format!("{:.0}", model.tokens_per_second))),
    ("decode/s", |model| Some(format!("{:.1}", model.decode_tokens_per_second?))),
    ("perplexity", |model| format_estimate(model.perplexity, model.perplexity_standard_error, 2)),
    ("KL", |model| format_estimate(model.kl_divergence, model.kl_divergence_standard_error, 4)),
    ("KL p99", |model| format_estimate(model.kl_divergence_p99, None, 3)),
    ("top-1 %", |model| {
        format_percentage(model.top1_agreement, model.top1_agreement_standard_error)
    }),
    ("cosine", |model| format_estimate(model.cosine, model.cosine_standard_error, 5)),
    ("neighbors %", |model| {
        format_percentage(model.neighbor_overlap, model.neighbor_overlap_standard_error)
    }),
];

fn format_estimate(
    value: Option<f64>,
    standard_error: Option<f64>,
    decimals: usize,
) -> Option<String> {
    let margin =
        standard_error.filter(|&error| error > 1e-7).map(|error| format!(" ± {error:.decimals$}"));
    Some(format!("{:.decimals$}{}", value?, margin.unwrap_or_default()))
}

fn format_percentage(fraction: Option<f64>, standard_error: Option<f64>) -> Option<String> {
    format_estimate(fraction.map(|x| 100.0 * x), standard_error.map(|x| 100.0 * x), 1)
}

impl Evaluation {
    /// The headings, and a row for each model.
    pub(super) fn format_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let columns = COLUMNS
            .iter()
            .filter(|(_, format)| self.models.iter().any(|model| format(model).is_some()));
        let format_row =
            |model| columns.clone().map(|(_, format)| format(model).unwrap_or_default()).collect();
        (
            columns.clone().map(|(heading, _)| *heading).collect(),
            self.models.iter().map(format_row).collect(),
        )
    }

    pub(super) fn format_summary(&self) -> String {
        let (task, unit) = match self.task {
            Task::CausalLanguageModel => ("A language model", "window"),
            Task::MaskedLanguageModel => ("A masked language model", "window"),
            Task::EncoderDecoder => ("An encoder-decoder model", "window"),
            Task::Classifier => ("A classifier", "line"),
            Task::Embedding => ("An embedding model", "line"),
        };
        let (tokens, sequences) =
            (Count(self.token_count, "token"), Count(self.sequence_count, unit));
        format!(
            "{task}, on {tokens} in {sequences} of up to {}. The first model is the reference; ± is a standard error.",
            self.window
        )
    }

    /// The path and the continuation of each model that has one for prompt `index`.
    pub(super) fn iter_continuations(&self, index: usize) -> impl Iterator<Item = (&str, &str)> {
        self.models
            .iter()
            .filter_map(move |model| Some((&*model.path, &**model.continuations.get(index)?)))
    }
}

impl Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (headings, mut rows) = self.format_table();
        rows.insert(0, headings.into_iter().map_into().collect());
        let get_width =
            |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        writeln!(f, "{}\n", self.format_summary())?;
        let path_width = get_width(0);
        for row in &rows {
            write!(f, "{:path_width$}", row[0])?;
            (1..row.len())
                .try_for_each(|column| write!(f, "  {:>1$}", row[column], get_width(column)))?;
            writeln!(f)?;
        }
        for (index, prompt) in self.prompts.iter().enumerate() {
            writeln!(f, "\n{} …", Escaped(prompt))?;
            for (path, text) in self.iter_continuations(index) {
                writeln!(f, "  {:path_width$}  {}", Escaped(path).to_string(), Escaped(text))?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {}", Escaped(note)))
    }
}
