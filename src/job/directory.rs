//! A job on an export directory: several graphs, with their configs and tokenizers.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use onnxforge_ir::{Error, FileError, Model, Result, is_onnxforge_output, write_atomically};
use onnxforge_passes::Selection;
use rustc_hash::FxHashSet;

use super::layout::GeneratedFile;
use super::{Job, Layout, QuantizeOptions};
use crate::dataset::{TextInputs, is_text_file};
use crate::files::{
    DirectoryListing, OverwritePolicy, copy_file, has_extension, list_visible_files,
    prepare_destination,
};
use crate::report::{Failure, FolderReport};
use crate::source::Source;

impl Job {
    /// Processes every graph under `input`, which may be any [`Source`]. With an `output` directory,
    /// the graphs are named by the layout and the other files are copied. Without, each result is
    /// written beside its graph, or for a download, a checkpoint or another layout into a directory
    /// such as `NAME-int8`. One failure does not stop the other graphs.
    pub fn run_directory(&self, input: &Path, output: Option<&Path>) -> Result<FolderReport> {
        self.validate()?;
        let source = Source::resolve(input, self.observer.as_ref())?;
        let needs_directory = source.nominal_path.is_some() || self.layout != Layout::Input;
        let derived = (output.is_none() && needs_directory)
            .then(|| self.derive_output_directory(&source))
            .transpose()?;
        let (input, output) = (source.path.as_path(), output.or(derived.as_deref()));
        if let Some(output) =
            output.filter(|output| same_file::is_same_file(input, output).unwrap_or(false))
        {
            return Err(FileError::OverwritesInput(output.to_owned()).into());
        }
        let listing = DirectoryListing::read(input, output)?;
        let mut policy = self.create_overwrite_policy();
        policy.add_inputs(&listing.model_files);
        if output.is_some() {
            policy.add_inputs(listing.other_files.iter().map(|file| input.join(file)));
        }
        let mode = self.quantize.as_ref().map(|options| &options.mode);
        let graphs = self.layout.map_graphs(input, &listing.graphs, mode)?;
        let sources = graphs.iter().map(|graph| graph.source.clone()).collect_vec();
        let unused = listing.graphs.into_iter().filter(|graph| !sources.contains(graph));
        let other_weights = listing.other_weights.into_iter().filter(|_| output.is_some());
        let mut report = FolderReport {
            skipped: listing.earlier_outputs,
            omitted: unused.chain(listing.variants).chain(other_weights).collect(),
            ..Default::default()
        };
        let mut jobs = self.specialize_for_graphs(input, &sources);
        self.discard_unusable_text(input, &sources, &mut jobs);
        for (graph, job) in graphs.iter().zip(jobs) {
            let destination =
                output.map(|output| prepare_destination(output, &graph.destination)).transpose();
            let source = input.join(&graph.source);
            let run = |path: Option<PathBuf>| {
                job.run_file(&source, &source, path.as_deref(), &mut policy)
            };
            match destination.and_then(run) {
                Ok(model_report) => report.models.push(model_report),
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(error) => report.failures.push(Failure::new(source, &error)),
            }
        }
        if let Some(output) = output {
            report.ignored = listing.ignored;
            let generated = self.layout.generate_files(input, output, &report.models, mode)?;
            write_other_files(input, output, listing.other_files, generated, &policy, &mut report);
        }
        Ok(report)
    }

    /// `NAME-int8`, unless that holds files and is no earlier output.
    fn derive_output_directory(&self, source: &Source) -> Result<PathBuf> {
        let mut name = source.get_nominal_path()?.into_os_string();
        name.push(self.get_output_suffix());
        let directory = PathBuf::from(name);
        let files = if directory.exists() { list_visible_files(&directory)? } else { Vec::new() };
        let graphs = files.iter().filter(|file| has_extension(file, "onnx"));
        let are_outputs = graphs.map(|graph| is_onnxforge_output(&directory.join(graph)));
        if files.is_empty() || are_outputs.reduce(|a, b| a && b) == Some(true) {
            return Ok(directory);
        }
        Err(Error::Usage(format!(
            "{} exists and was not written by onnxforge, so it is not replaced; remove it, or \
             choose an output with -o",
            directory.display()
        )))
    }

    /// One job for each graph, without the names in the options that match only in other graphs.
    /// A name that matches in no graph is kept, so that it is reported.
    fn specialize_for_graphs(&self, root: &Path, graphs: &[PathBuf]) -> Vec<Self> {
        let names = self.list_option_names();
        let find_matches = |graph: &PathBuf| -> FxHashSet<OptionName> {
            let model = (!names.is_empty()).then(|| Model::load(root.join(graph)).ok()).flatten();
            let is_match = |name: &OptionName| model.as_ref().is_some_and(|m| name.matches(m));
            names.iter().copied().filter(is_match).collect()
        };
        let matches: Vec<_> = graphs.iter().map(find_matches).collect();
        let matched_anywhere: FxHashSet<_> = matches.iter().flatten().collect();
        let specialize = |matched: &FxHashSet<OptionName>| {
            let applies =
                |name: OptionName| matched.contains(&name) || !matched_anywhere.contains(&name);
            let mut job = self.clone();
            job.optimize.shape.retain(|(name, _)| applies(OptionName::Input(name)));
            job.optimize.dim.retain(|(name, _)| applies(OptionName::Dimension(name)));
            if let Some(options) = &mut job.quantize {
                let had_includes = !options.selection.include.is_empty();
                options.selection.exclude.retain(|pattern| applies(OptionName::Pattern(pattern)));
                options.selection.include.retain(|pattern| applies(OptionName::Pattern(pattern)));
                if had_includes && options.selection.include.is_empty() {
                    options.selection.exclude.push("*".to_owned());
                    options.budget = None;
                }
            }
            job
        };
        matches.iter().map(specialize).collect()
    }

    /// Where only some graphs take text, the others get generated inputs.
    fn discard_unusable_text(&self, root: &Path, graphs: &[PathBuf], jobs: &mut [Self]) {
        if !self.iter_data_paths().any(is_text_file) {
            return;
        }
        let takes_text =
            |graph| Model::load(root.join(graph)).and_then(|model| TextInputs::new(&model)).is_ok();
        let flags: Vec<bool> = graphs.iter().map(takes_text).collect();
        for (job, _) in
            jobs.iter_mut().zip(&flags).filter(|(_, flag)| !**flag && flags.contains(&true))
        {
            job.quantize.iter_mut().for_each(QuantizeOptions::discard_text);
            job.verify
                .iter_mut()
                .for_each(|options| _ = options.inputs.take_if(|path| is_text_file(path)));
        }
    }

    fn list_option_names(&self) -> Vec<OptionName<'_>> {
        let inputs = self.optimize.shape.iter().map(|(name, _)| OptionName::Input(name));
        let dimensions = self.optimize.dim.iter().map(|(name, _)| OptionName::Dimension(name));
        let patterns = self
            .quantize
            .iter()
            .flat_map(|options| options.selection.exclude.iter().chain(&options.selection.include));
        inputs.chain(dimensions).chain(patterns.map(|text| OptionName::Pattern(text))).collect()
    }
}

/// Writes `generated`, and copies the rest of `files`.
fn write_other_files(
    input: &Path,
    output: &Path,
    mut files: Vec<PathBuf>,
    generated: Vec<GeneratedFile>,
    policy: &OverwritePolicy,
    report: &mut FolderReport,
) {
    files.retain(|file| generated.iter().all(|(name, _)| file != *name));
    let generated = generated.into_iter().map(|(name, text)| (PathBuf::from(name), Some(text)));
    for (file, text) in files.into_iter().map(|file| (file, None)).chain(generated) {
        let destination = output.join(&file);
        let is_replaced = destination.symlink_metadata().is_ok();
        let result = match &text {
            None => copy_file(input, output, &file, policy),
            Some(text) => (policy.check_file(&destination))
                .and_then(|()| write_atomically(&destination, text.as_bytes(), None))
                .map(|()| text.len() as u64),
        };
        match result {
            Ok(size) => {
                report.other_bytes += size;
                report.replaced.extend(is_replaced.then_some(destination));
                if text.is_some() { &mut report.generated } else { &mut report.copied }.push(file);
            }
            Err(error) => report.failures.push(Failure::new(input.join(file), &error)),
        }
    }
}

/// A name in an option that refers to a part of a model.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum OptionName<'a> {
    Input(&'a str),
    Dimension(&'a str),
    Pattern(&'a str),
}

impl OptionName<'_> {
    fn matches(self, model: &Model) -> bool {
        let mut inputs = model.graph.declared_inputs();
        match self {
            Self::Input(name) => inputs.any(|input| input.name() == name),
            Self::Dimension(name) => inputs
                .flat_map(|input| input.dims().unwrap_or_default())
                .any(|dim| dim.dim_param() == name),
            Self::Pattern(pattern) => Selection::matches_any(pattern, model),
        }
    }
}
