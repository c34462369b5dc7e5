//! Removing temporary files when a signal ends the process.

use onnxforge_ir::{Error, remove_temporary_files};

use crate::report::get_exit_status;

/// Handles SIGINT, SIGTERM and SIGHUP, except those that the parent process set to be ignored.
pub(super) fn install_handler() {
    preserve_ignored_signals(|| {
        // This fails only if the embedding program has a handler, which then takes precedence.
        let _ = ctrlc::set_handler(|| {
            remove_temporary_files();
            std::process::exit(get_exit_status(&Error::Interrupted).into());
        });
    });
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "there is no safe interface to signal dispositions")]
fn preserve_ignored_signals(install: impl FnOnce()) {
    use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};

    let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
    // While they are blocked, none is delivered under a temporary disposition.
    let Ok(previous_mask) = SigSet::from_iter(signals).thread_swap_mask(SigmaskHow::SIG_BLOCK)
    else {
        return;
    };
    // SAFETY: `SigDfl` and `SigIgn` run no code, and the previous handler is never called.
    let set_disposition = |number, handler| unsafe { signal(number, handler) };
    let previous = signals.map(|number| (number, set_disposition(number, SigHandler::SigDfl)));
    install();
    for (number, handler) in previous {
        if matches!(handler, Ok(SigHandler::SigIgn)) {
            let _ = set_disposition(number, SigHandler::SigIgn);
        }
    }
    let _ = previous_mask.thread_set_mask();
}

#[cfg(not(unix))]
fn preserve_ignored_signals(install: impl FnOnce()) {
    install();
}
