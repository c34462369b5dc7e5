//! Exporting a checkpoint with the Python package `onnxforge_export`, in a child process.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs};

use itertools::Itertools;
use onnxforge_ir::{DataError, Error, FileError, Result};
use onnxforge_passes::Observer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Fetched, WeightFormat, fetch_input};
use crate::files::names::is_weight_file;
use crate::files::{
    OverwritePolicy, copy_file, has_extension, is_hidden, list_visible_files, prepare_destination,
};
use crate::report::format::{ByteSize, Count, Escaped};

/// The current directory is taken off the search path, since it may be a downloaded model's.
const LAUNCHER: &str = "\
import sys
sys.path[:] = filter(None, sys.path)
try:
    from onnxforge_export.command import main
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(3)
main()";
const MISSING_PACKAGE_STATUS: i32 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

static PYTHON_INTERPRETER: OnceLock<PathBuf> = OnceLock::new();

/// Sets the interpreter that exports, for a caller that knows it. `ONNXFORGE_PYTHON` overrides it.
pub fn set_python_interpreter(path: PathBuf) {
    PYTHON_INTERPRETER.get_or_init(|| path);
}

/// The options of `export`.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct ExportOptions {
    /// Optimum's name of the task, such as feature-extraction [default: that of the checkpoint's
    /// architecture, with a cache if it generates]
    #[cfg_attr(feature = "cli", arg(long))]
    pub task: Option<String>,
    /// Run the Python code that comes with the checkpoint
    #[cfg_attr(feature = "cli", arg(long))]
    pub trust_remote_code: bool,
}

/// The result of `export`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Export {
    /// The directory that was written.
    pub output: String,
    /// The task that was exported.
    pub task: String,
    /// The files that were written, relative to `output`.
    pub files: Vec<String>,
    /// Those of `files` that replaced an existing file.
    pub replaced: Vec<String>,
    /// The total size of `files`.
    pub bytes: u64,
    /// The time taken, including any download.
    pub seconds: f64,
}

impl Display for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let graphs = self.files.iter().filter(|file| has_extension(file.as_ref(), "onnx"));
        writeln!(f, "{} ({}, {:.1} s)", Escaped(&self.output), Escaped(&self.task), self.seconds)?;
        writeln!(f, "  graphs     {}", graphs.map(Escaped).join(", "))?;
        writeln!(
            f,
            "  size       {} in {}",
            ByteSize(self.bytes),
            Count(self.files.len(), "file")
        )?;
        match self.replaced.is_empty() {
            true => Ok(()),
            false => writeln!(f, "  replaced   {}", self.replaced.iter().map(Escaped).join(", ")),
        }
    }
}

/// Exports the checkpoint `input`, a directory or `hf://ORG/NAME`, as float32 graphs with its
/// configs and tokenizer. `output` defaults to the input's name plus `-onnx`.
pub fn export_checkpoint(
    input: &Path,
    output: Option<&Path>,
    options: &ExportOptions,
    observer: Option<&Arc<Observer>>,
) -> Result<Export> {
    let start = Instant::now();
    let Fetched { source, is_checkpoint } = fetch_input(input, WeightFormat::Checkpoint, observer)?;
    source.path.metadata().map_err(Error::io("read", input))?;
    if !is_checkpoint {
        return Err(Error::Usage(format!(
            "{} is not a checkpoint: expected a directory with config.json, and model.safetensors \
             or pytorch_model.bin",
            input.display()
        )));
    }
    let mut derived = source.get_nominal_path()?.into_os_string();
    derived.push("-onnx");
    if output.is_none() && Path::new(&derived).exists() {
        let reason = "exists, so it is not replaced; remove it, or choose an output with -o";
        return Err(Error::Usage(format!("{} {reason}", derived.display())));
    }
    let output = output.unwrap_or(derived.as_ref());
    if same_file::is_same_file(&source.path, output).unwrap_or(false) {
        return Err(FileError::OverwritesInput(output.to_owned()).into());
    }
    let is_new_directory = !output.exists();
    let (staging, task) = export_into_staging(&source.path, output, options, observer)
        .inspect_err(|_| drop(is_new_directory.then(|| fs::remove_dir(output))))?;
    let (mut files, mut replaced, mut bytes) = (Vec::new(), Vec::new(), 0);
    for file in list_visible_files(staging.path())? {
        let (from, to) = (staging.path().join(&file), prepare_destination(output, &file)?);
        bytes += from.metadata().map_err(Error::io("read", &from))?.len();
        replaced.extend(to.exists().then(|| file.display().to_string()));
        fs::rename(from, &to).map_err(Error::io("write", &to))?;
        files.push(file.display().to_string());
    }
    let (output, seconds) = (output.display().to_string(), start.elapsed().as_secs_f64());
    Ok(Export { output, task, files, replaced, bytes, seconds })
}

pub(super) fn get_hugging_face_home() -> PathBuf {
    env::var_os("HF_HOME").map(PathBuf::from).unwrap_or_else(|| {
        let home_cache = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
        env::var_os("XDG_CACHE_HOME").map_or_else(home_cache, PathBuf::from).join("huggingface")
    })
}

/// Leaves out the subdirectories that hold graphs, such as earlier outputs.
fn list_checkpoint_files(checkpoint: &Path) -> Result<Vec<PathBuf>> {
    let mut files = list_visible_files(checkpoint)?;
    let graphs = files.iter().filter(|file| has_extension(file, "onnx"));
    let directories =
        graphs.filter_map(|graph| graph.iter().next().map(PathBuf::from)).collect_vec();
    files.retain(|file| !directories.iter().any(|directory| file.starts_with(directory)));
    Ok(files)
}

fn format_hash(value: impl Hash) -> String {
    let mut hasher = rustc_hash::FxHasher::default();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Returns the export of `checkpoint` in Hugging Face's cache for derived files. The cache keeps
/// one export for each checkpoint directory, and replaces it when a file there changes.
pub(super) fn export_into_cache(
    checkpoint: &Path,
    nominal_path: &Path,
    observer: Option<&Arc<Observer>>,
) -> Result<PathBuf> {
    let canonical = checkpoint.canonicalize().map_err(Error::io("read", checkpoint))?;
    let get_version = |file: PathBuf| {
        let metadata = checkpoint.join(&file).metadata().ok();
        (file, metadata.map(|metadata| (metadata.len(), metadata.modified().ok())))
    };
    let versions = list_checkpoint_files(checkpoint)?.into_iter().map(get_version).collect_vec();
    let assets = env::var_os("HF_ASSETS_CACHE")
        .map_or_else(|| get_hugging_face_home().join("assets"), PathBuf::from);
    let name = nominal_path.file_name().unwrap_or_default().display();
    let parent = assets.join("onnxforge").join(format!("{name}-{}", format_hash(canonical)));
    let directory = parent.join(format_hash((env!("CARGO_PKG_VERSION"), versions)));
    if directory.is_dir() {
        return Ok(directory);
    }
    let (staging, _) = export_into_staging(checkpoint, &parent, &Default::default(), observer)?;
    // The rename fails if a concurrent run has finished first.
    if let Err(error) = fs::rename(staging.path(), &directory)
        && !directory.is_dir()
    {
        return Err(Error::io("write", &directory)(error));
    }
    let entries = parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for outdated in entries.filter(|path| *path != directory && !is_hidden(path)) {
        // A failure costs only disk space.
        let _ = fs::remove_dir_all(outdated);
    }
    Ok(directory)
}

/// Exports into a temporary directory in `parent`, and returns it with the task.
fn export_into_staging(
    checkpoint: &Path,
    parent: &Path,
    options: &ExportOptions,
    observer: Option<&Arc<Observer>>,
) -> Result<(TempDir, String)> {
    let checkpoint_files = list_checkpoint_files(checkpoint)?;
    let staging = fs::create_dir_all(parent)
        .and_then(|()| TempDir::with_prefix_in(".export-", parent))
        .map_err(Error::io("create", parent))?;
    let task = run_exporter(checkpoint, staging.path(), options, observer)?;
    // The license, and files such as the modules of sentence-transformers.
    for file in checkpoint_files {
        if !is_weight_file(&file) && !staging.path().join(&file).exists() {
            copy_file(checkpoint, staging.path(), &file, &OverwritePolicy::default())?;
        }
    }
    Ok((staging, task))
}

/// Returns the task. The exporter's last line is that on success, and else the error.
fn run_exporter(
    checkpoint: &Path,
    output: &Path,
    options: &ExportOptions,
    observer: Option<&Arc<Observer>>,
) -> Result<String> {
    let python = (env::var_os("ONNXFORGE_PYTHON").filter(|path| !path.is_empty()))
        .map(PathBuf::from)
        .or_else(|| PYTHON_INTERPRETER.get().cloned())
        .unwrap_or_else(|| if cfg!(windows) { "python" } else { "python3" }.into());
    let mut command = Command::new(&python);
    command.args(["-c", LAUNCHER]).args(options.task.iter().map(|task| format!("--task={task}")));
    match options.trust_remote_code {
        true => command.arg("--trust-remote-code"),
        false => command.env("HF_HUB_OFFLINE", "1"),
    };
    command.env("PYTHONIOENCODING", "utf-8").arg("--").args([checkpoint, output]);
    let create_install_error = |cause: &dyn Display| {
        Error::Usage(format!(
            "{} is a checkpoint, and exporting it needs PyTorch and Optimum ({}: {cause}); \
             install them with: pip install \"onnxforge[export]\"",
            checkpoint.display(),
            python.display()
        ))
    };
    let (status, log) = match run_to_completion(command, observer) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(create_install_error(&error)),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Err(Error::Interrupted),
        result => result.map_err(Error::io("run", &python)),
    }?;
    let last_line = log.lines().last().unwrap_or_default();
    let reason = match status.code() {
        Some(0) => return Ok(last_line.to_owned()),
        Some(MISSING_PACKAGE_STATUS) => return Err(create_install_error(&last_line)),
        Some(_) => format!("cannot be exported: {last_line}"),
        None => format!("the exporter was terminated by {status}"),
    };
    Err(DataError { path: checkpoint.to_owned(), reason }.into())
}

/// Returns the status and all output. The exporter stops when its standard input closes, so it
/// does not outlive this process.
fn run_to_completion(
    mut command: Command,
    observer: Option<&Arc<Observer>>,
) -> io::Result<(ExitStatus, String)> {
    let mut log = tempfile::tempfile()?;
    let mut child =
        command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if observer.is_some_and(|observer| !observer("exporting", 0, 1)) {
            // `wait` closes standard input.
            child.wait()?;
            return Err(io::ErrorKind::Interrupted.into());
        }
        std::thread::sleep(POLL_INTERVAL);
    };
    let mut output = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut output))?;
    Ok((status, String::from_utf8_lossy(&output).into_owned()))
}
