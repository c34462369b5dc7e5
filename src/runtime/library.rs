//! Finding `libonnxruntime`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};

use onnxforge_ir::{Result, RuntimeError};
use ort::environment::Environment;

const INSTALL_HINT: &str =
    "install it with `pip install onnxruntime`, or set ORT_DYLIB_PATH to its library";

static PACKAGE_DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// Sets the directory of the `onnxruntime` Python package, for a caller that knows it.
pub fn set_package_directory(directory: PathBuf) {
    PACKAGE_DIRECTORY.get_or_init(|| directory);
}

/// Loads the library at `ORT_DYLIB_PATH`, or else the one in the `onnxruntime` Python package.
pub(crate) fn load_library() -> Result<()> {
    get_environment().map(drop)
}

pub(super) fn get_environment() -> Result<Environment> {
    static LOADED: Mutex<Option<Environment>> = Mutex::new(None);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(environment) = &*loaded {
        return Ok(environment.clone());
    }
    let configured =
        std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty()).map(PathBuf::from);
    let path = configured
        .or_else(|| find_library(&PACKAGE_DIRECTORY.get().cloned().or_else(find_python_package)?));
    let path =
        path.ok_or_else(|| RuntimeError::Unavailable(format!("not found; {INSTALL_HINT}")))?;
    let create_error =
        |reason: String| RuntimeError::Unavailable(format!("{reason}; {INSTALL_HINT}"));
    let builder = ort::init_from(&path).map_err(|error| create_error(error.to_string()))?;
    // Its errors come back as results; its log would repeat them.
    let builder =
        builder.with_telemetry(false).with_logger(std::sync::Arc::new(|_, _, _, _, _| {}));
    Ok(loaded.insert(builder.build().map_err(|error| create_error(error.to_string()))?).clone())
}

fn find_python_package() -> Option<PathBuf> {
    // The current directory is taken off the search path, since it may be a downloaded model's.
    const SCRIPT: &str = "import sys; sys.path[:] = filter(None, sys.path); import os, importlib.util as u; \
        sys.stdout.buffer.write(os.fsencode(u.find_spec('onnxruntime').submodule_search_locations[0]))";
    ["python3", "python"].into_iter().find_map(|python| {
        let output = Command::new(python)
            .args(["-c", SCRIPT])
            .output()
            .ok()
            .filter(|output| output.status.success())?;
        // The script writes bytes, so the console's encoding does not matter.
        cfg_select! {
            unix => Some(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(output.stdout).into()),
            _ => String::from_utf8(output.stdout).ok().map(PathBuf::from),
        }
    })
}

fn find_library(package: &Path) -> Option<PathBuf> {
    let files = package.join("capi").read_dir().ok()?.flatten();
    let is_library = |name: &str| name.starts_with("libonnxruntime.") || name == "onnxruntime.dll";
    files
        .filter(|file| file.file_name().to_str().is_some_and(is_library))
        .map(|file| file.path())
        .max()
}
