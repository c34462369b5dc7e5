//! Runs work without the GIL, while the calling thread checks for Ctrl-C and reports progress.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use onnxforge::{Error, FileError, Observer};
use pyo3::exceptions::{PyKeyboardInterrupt, PyOSError};
use pyo3::prelude::*;

pyo3::import_exception!(onnxforge.errors, AccuracyError);
pyo3::import_exception!(onnxforge.errors, InternalError);
pyo3::import_exception!(onnxforge.errors, ModelError);
pyo3::import_exception!(onnxforge.errors, RunError);
pyo3::import_exception!(onnxforge.errors, UsageError);

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The stack size of a main thread.
const STACK_SIZE: usize = 8 << 20;

pub fn run<T: Send>(
    py: Python,
    progress: Option<&Py<PyAny>>,
    work: impl FnOnce(Arc<Observer>) -> onnxforge::Result<T> + Send,
) -> PyResult<T> {
    let (stop, state) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(None)));
    let observer = {
        let (stop, state) = (stop.clone(), state.clone());
        move |task: &str, done, total| {
            *state.lock().unwrap_or_else(PoisonError::into_inner) =
                Some((task.to_owned(), done, total));
            !stop.load(Ordering::Relaxed)
        }
    };
    let poll = |py: Python| {
        py.check_signals()?;
        let latest = state.lock().unwrap_or_else(PoisonError::into_inner).take();
        progress
            .zip(latest)
            .map_or(Ok(()), |(progress, latest)| progress.call1(py, latest).map(drop))
    };
    let wait = || {
        std::thread::scope(|scope| {
            let (done, finished) = std::sync::mpsc::channel::<()>();
            let worker =
                std::thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(scope, || {
                    let _done = done;
                    onnxforge::runtime::set_interrupt_flag(stop.clone());
                    work(Arc::new(observer))
                })?;
            while finished.recv_timeout(POLL_INTERVAL)
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                Python::attach(poll).inspect_err(|_| stop.store(true, Ordering::Relaxed))?;
            }
            worker
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .map_err(convert_error)
        })
    };
    py.detach(wait)
}

pub fn convert_error(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::File(FileError::Io { source, .. }) => match source.raw_os_error() {
            Some(number) => PyOSError::new_err((number, message)),
            None => std::io::Error::new(source.kind(), message).into(),
        },
        Error::Usage(_) | Error::Data(_) | Error::File(FileError::OverwritesInput(_)) => {
            UsageError::new_err(message)
        }
        Error::Runtime(_) => RunError::new_err(message),
        Error::Budget(_) => AccuracyError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(message),
        Error::Model(_) | Error::InFile { .. } | Error::File(FileError::Changed(_)) => {
            ModelError::new_err(message)
        }
        Error::Internal(_) => InternalError::new_err(message),
    }
}
