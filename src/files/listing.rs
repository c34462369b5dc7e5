//! The files under a directory, classified by what a run does with them.

use std::path::{Path, PathBuf};

use onnxforge_ir::{Error, Model, Result};
use rustc_hash::FxHashSet;
use walkdir::WalkDir;

use super::names::{find_variant_source, is_weight_file};
use super::provenance::SourceIndex;
use super::{has_extension, is_hidden};

/// Paths are relative to the directory, unless a field says otherwise.
#[derive(Default)]
pub(crate) struct DirectoryListing {
    /// The graphs to process.
    pub graphs: Vec<PathBuf>,
    /// Graphs that onnxforge wrote from those in `graphs`.
    pub earlier_outputs: Vec<PathBuf>,
    /// Other tools' conversions of those in `graphs`, such as `model_quantized.onnx`.
    pub variants: Vec<PathBuf>,
    /// Checkpoints, and the external data of `variants`.
    pub other_weights: Vec<PathBuf>,
    /// The files to copy, such as configs and tokenizers.
    pub other_files: Vec<PathBuf>,
    /// Hidden entries, and the files that belong to `earlier_outputs`.
    pub ignored: Vec<PathBuf>,
    /// The canonical paths of `graphs` and of their external data.
    pub model_files: FxHashSet<PathBuf>,
}

impl DirectoryListing {
    /// `output_directory` is where the run writes, which may be below `root`.
    pub fn read(root: &Path, output_directory: Option<&Path>) -> Result<Self> {
        let canonical_root = root.canonicalize().map_err(Error::io("read", root))?;
        let (files, ignored) = list_files(root, &canonical_root);
        let (graphs, other_files): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| has_extension(file, "onnx"));
        let nested_output = output_directory.and_then(|directory| {
            let canonical = directory.canonicalize().ok()?;
            Some(canonical.strip_prefix(&canonical_root).ok()?.to_owned())
        });
        let nested_output = nested_output.filter(|path| !path.as_os_str().is_empty());

        let mut listing = Self { ignored, ..Self::default() };
        let (sources, mut output_files) = (SourceIndex::new(root, &graphs), FxHashSet::default());
        let relative_paths: FxHashSet<&Path> = graphs.iter().map(PathBuf::as_path).collect();
        for graph in &graphs {
            if find_variant_source(graph).is_some_and(|path| relative_paths.contains(&*path)) {
                listing.variants.push(graph.clone());
                continue;
            }
            // A graph that does not load is reported when it is processed.
            let model = Model::load(root.join(graph)).ok();
            let is_destination = nested_output.as_ref().is_some_and(|directory| {
                // A layout may have moved the graph into `onnx/`.
                (graph.strip_prefix(directory))
                    .is_ok_and(|path| relative_paths.contains(path) || path.starts_with("onnx"))
            });
            let is_earlier_output = model.as_ref().is_some_and(|model| {
                is_destination && model.metadata(Model::MARK).is_some()
                    || sources.is_earlier_output(graph, model)
            });
            let (list, files) = match is_earlier_output {
                true => (&mut listing.earlier_outputs, &mut output_files),
                false => (&mut listing.graphs, &mut listing.model_files),
            };
            list.push(graph.clone());
            let paths = model.iter().flat_map(Model::source_paths).cloned();
            files.extend(paths.chain([root.join(graph)]).flat_map(|path| path.canonicalize()));
        }
        if listing.graphs.is_empty() {
            return Err(Error::Usage(format!("{} contains no .onnx file", root.display())));
        }

        let input_directories: FxHashSet<&Path> =
            listing.graphs.iter().flat_map(|graph| graph.ancestors()).collect();
        let output_directories: FxHashSet<&Path> = (listing.earlier_outputs.iter())
            .flat_map(|graph| graph.ancestors().skip(1))
            .filter(|directory| !input_directories.contains(directory))
            .collect();
        for file in other_files {
            let canonical = root.join(&file).canonicalize().unwrap_or_default();
            if listing.model_files.contains(&canonical) {
                continue;
            }
            let belongs_to_output = output_files.contains(&canonical)
                || file.ancestors().any(|directory| output_directories.contains(directory));
            match belongs_to_output {
                true => listing.ignored.push(file),
                false if is_weight_file(&file) => listing.other_weights.push(file),
                false => listing.other_files.push(file),
            }
        }
        Ok(listing)
    }
}

/// The relative paths of the files under `root` that are not hidden.
pub(crate) fn list_visible_files(root: &Path) -> Result<Vec<PathBuf>> {
    Ok(list_files(root, &root.canonicalize().map_err(Error::io("read", root))?).0)
}

/// Returns the visible files and the hidden entries. A link that is broken, loops or points
/// outside `root` counts as a file, so that copying it reports the cause.
fn list_files(root: &Path, canonical_root: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (mut files, mut hidden) = (Vec::new(), Vec::new());
    let mut entries =
        WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let path = match &entry {
            Ok(entry) => entry.path(),
            Err(error) => error.path().unwrap_or(root),
        };
        if entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()) {
            let is_inside = path.canonicalize().is_ok_and(|path| path.starts_with(canonical_root));
            if is_inside && !is_hidden(path) {
                continue;
            }
            entries.skip_current_dir();
        }
        let list = if is_hidden(path) { &mut hidden } else { &mut files };
        list.extend(path.strip_prefix(root).ok().map(Path::to_owned));
    }
    (files, hidden)
}
