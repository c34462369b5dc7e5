//! Downloading the files of a repository that a run needs, into the Hugging Face cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, io};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::{RepoTreeEntry, RepoTypeModel};
use hf_hub::{HFClient, HFError, HFRepositorySync};
use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result};
use onnxforge_passes::Observer;

use super::export::get_hugging_face_home;
use super::reference::{HubReference, is_relative_path};
use super::{Fetched, Source, WeightFormat};
use crate::files::names::{
    find_checkpoint_weights, find_variant_source, is_merged_into, is_weight_file,
};
use crate::files::{has_extension, is_hidden, list_visible_files};

/// A larger file is taken for weights in an unknown format. The largest tokenizers have 35 MB.
const MAX_SUPPORT_FILE_SIZE: u64 = 64 << 20;
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;

/// The size of each file, by its path in the repository.
type FileSizes = BTreeMap<PathBuf, u64>;

struct Repository<'a> {
    client: HFRepositorySync<RepoTypeModel>,
    reference: &'a HubReference,
    observer: Option<&'a Arc<Observer>>,
    sizes: FileSizes,
    /// Set if the Hub is not contacted. `sizes` then lists this directory.
    offline_snapshot: Option<PathBuf>,
}

/// Downloads the float graphs of `reference` or its checkpoint, with the configs and tokenizers.
pub(super) fn download_model(
    reference: &HubReference,
    preferred: WeightFormat,
    observer: Option<&Arc<Observer>>,
) -> Result<Fetched> {
    let repository = Repository::open(reference, observer)?;
    let path = Path::new(&reference.path);
    let is_file = has_extension(path, "onnx");
    let directory = path.parent().filter(|_| is_file).unwrap_or(path);
    let files = repository.sizes.keys().filter_map(|file| file.strip_prefix(directory).ok());
    let files = files.filter(|file| !file.ancestors().any(is_hidden));
    let files = files.map(Path::to_owned).collect_vec();
    let (weights, is_checkpoint) = match is_file {
        true => {
            (files.iter().filter(|file| directory.join(file) == path).cloned().collect(), false)
        }
        false => select_weights(&files, preferred),
    };
    if weights.is_empty() {
        let reason = match (&repository.offline_snapshot, is_file) {
            (Some(_), _) => "the Hub is not available, and the cache has no weights for it",
            (None, true) => "the repository has no such file",
            (None, false) => "it has no .onnx file, and no config.json with a checkpoint",
        };
        return Err(create_error(reference, io::ErrorKind::NotFound, reason));
    }
    let support_files = files.iter().filter(|file| {
        !has_extension(file, "onnx")
            && !is_weight_file(file)
            && repository.sizes[&directory.join(file)] <= MAX_SUPPORT_FILE_SIZE
            && !(is_file && file.iter().count() > 1)
    });
    let selected = weights.iter().chain(support_files).map(|file| directory.join(file));
    let snapshot = repository.download_files(&selected.collect_vec())?;
    for graph in weights.iter().filter(|_| !is_checkpoint) {
        repository.download_external_data(&snapshot, &directory.join(graph))?;
    }
    let name = path.file_name().filter(|_| is_file).unwrap_or(reference.name.as_ref());
    let local_path = snapshot.join(path).components().collect();
    Ok(Fetched {
        source: Source { path: local_path, nominal_path: Some(name.into()) },
        is_checkpoint,
    })
}

/// Returns the weight files to download, and whether they are a checkpoint.
fn select_weights(files: &[PathBuf], preferred: WeightFormat) -> (Vec<PathBuf>, bool) {
    let graphs = files.iter().filter(|file| has_extension(file, "onnx")).cloned().collect_vec();
    let float_graphs = (graphs.iter())
        .filter(|graph| find_variant_source(graph).is_none() && !is_merged_into(graph, &graphs))
        .cloned()
        .collect_vec();
    match find_checkpoint_weights(files) {
        Some(weights) if float_graphs.is_empty() || preferred == WeightFormat::Checkpoint => {
            (weights, true)
        }
        _ if preferred == WeightFormat::Checkpoint => (Vec::new(), false),
        _ if float_graphs.is_empty() => (graphs, false),
        _ => (float_graphs, false),
    }
}

impl<'a> Repository<'a> {
    /// Lists the repository, or its cached files if the Hub is disabled or cannot be reached.
    fn open(reference: &'a HubReference, observer: Option<&'a Arc<Observer>>) -> Result<Self> {
        let convert = |error| convert_error(reference, error);
        let client = create_client().map_err(convert)?.model(&reference.owner, &reference.name);
        let revision = || reference.revision.clone();
        let is_offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"));
        let list_tree = || client.list_tree().maybe_revision(revision()).recursive(true).send();
        let network_error = match (!is_offline).then(list_tree) {
            Some(Ok(entries)) => {
                let sizes = entries.into_iter().filter_map(|entry| match entry {
                    RepoTreeEntry::File { path, size, .. } if is_relative_path(&path) => {
                        Some((path.into(), size))
                    }
                    _ => None,
                });
                let sizes = sizes.collect();
                return Ok(Self { client, reference, observer, sizes, offline_snapshot: None });
            }
            Some(Err(error)) if is_access_error(&error) => return Err(convert(error)),
            Some(Err(error)) => Some(error),
            None => None,
        };
        let cached = client.snapshot_download().maybe_revision(revision()).local_files_only(true);
        let snapshot = cached.send().map_err(|error| convert(network_error.unwrap_or(error)))?;
        let sizes = list_visible_files(&snapshot)?.into_iter().map(|file| (file, 0)).collect();
        Ok(Self { client, reference, observer, sizes, offline_snapshot: Some(snapshot) })
    }

    /// Returns the snapshot directory.
    fn download_files(&self, files: &[PathBuf]) -> Result<PathBuf> {
        if let Some(snapshot) = &self.offline_snapshot {
            return Ok(snapshot.clone());
        }
        let escape = |file: &PathBuf| {
            file.iter().map(|part| globset::escape(&part.to_string_lossy())).join("/")
        };
        let progress = self.observer.map(|observer| {
            let total = files.iter().map(|file| self.sizes[file]).sum();
            Progress::new(DownloadProgress {
                observer: observer.clone(),
                total,
                completed: Mutex::default(),
            })
        });
        let snapshot = (self.client.snapshot_download())
            .maybe_revision(self.reference.revision.clone())
            .allow_patterns(files.iter().map(escape).collect())
            .maybe_progress(progress)
            .send()
            .map_err(|error| convert_error(self.reference, error))?;
        // The client caches the body of an error response as if it were the file.
        let has_wrong_size = |file: &&PathBuf| {
            !snapshot.join(file).metadata().is_ok_and(|actual| actual.len() == self.sizes[*file])
        };
        let incomplete = files.iter().filter(has_wrong_size).collect_vec();
        if incomplete.is_empty() {
            return Ok(snapshot);
        }
        for link in incomplete.iter().map(|file| snapshot.join(file)) {
            let _ = (link.canonicalize().and_then(fs::remove_file), fs::remove_file(&link));
        }
        let names = incomplete.iter().map(|file| file.display()).join(", ");
        let reason = format!("the size of {names} differs from the Hub's listing; try again");
        Err(create_error(self.reference, io::ErrorKind::InvalidData, &reason))
    }

    /// Downloads the files whose names occur in `graph`, unless it loads without them.
    fn download_external_data(&self, snapshot: &Path, graph: &Path) -> Result<()> {
        let path = snapshot.join(graph);
        if Model::load(&path).is_ok() {
            return Ok(());
        }
        let contents = fs::read(&path).map_err(Error::io("read", &path))?;
        let (text, directory) = (String::from_utf8_lossy(&contents), graph.with_file_name(""));
        let is_referenced = |file: &&PathBuf| {
            let location = file.strip_prefix(&directory).ok().and_then(Path::to_str);
            location.is_some_and(|location| text.contains(location))
        };
        self.download_files(&self.sizes.keys().filter(is_referenced).cloned().collect_vec())?;
        Ok(())
    }
}

fn create_client() -> Result<hf_hub::HFClientSync, HFError> {
    let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
    let http_client = reqwest::Client::builder()
        .user_agent(concat!("onnxforge/", env!("CARGO_PKG_VERSION")))
        .read_timeout(Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS)))
        .build()?;
    // The client's own default needs `HOME`, which Windows does not set.
    let configured = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(env::var_os);
    let cache = configured.map_or_else(|| get_hugging_face_home().join("hub"), PathBuf::from);
    HFClient::builder().client(http_client).cache_dir(cache).build_sync()
}

fn create_error(reference: &HubReference, kind: io::ErrorKind, reason: &str) -> Error {
    Error::io("download", Path::new(&reference.to_string()))(io::Error::new(kind, reason))
}

/// The Hub answers alike for a repository that is missing and one that is private.
fn is_access_error(error: &HFError) -> bool {
    match error {
        HFError::Http { context } => matches!(context.status.as_u16(), 401 | 403 | 404),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            true
        }
        _ => false,
    }
}

fn convert_error(reference: &HubReference, error: HFError) -> Error {
    let (kind, reason) = match error {
        _ if is_access_error(&error) => (
            io::ErrorKind::NotFound,
            format!(
                "the repository or revision does not exist, or needs a token in HF_TOKEN ({error})"
            ),
        ),
        HFError::LocalEntryNotFound { .. } => {
            (io::ErrorKind::NotFound, "HF_HUB_OFFLINE is set, and it is not in the cache".into())
        }
        _ => {
            let first: &dyn std::error::Error = &error;
            let causes = std::iter::successors(first.source(), |cause| cause.source());
            let cause = causes.last().map(|cause| format!(": {cause}")).unwrap_or_default();
            (io::ErrorKind::Other, format!("{error}{cause}"))
        }
    };
    create_error(reference, kind, &reason)
}

struct DownloadProgress {
    observer: Arc<Observer>,
    total: u64,
    /// The bytes received of each file.
    completed: Mutex<BTreeMap<String, u64>>,
}

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let mut completed = self.completed.lock().unwrap_or_else(PoisonError::into_inner);
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                completed
                    .extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                completed.values().sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        (self.observer)("downloading", done.min(self.total), self.total);
    }
}
