//! A progress bar on stderr, on a terminal only.

use std::io::IsTerminal;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use onnxforge_passes::Observer;

/// The bar is cleared when the observer is dropped.
pub(super) fn create_observer() -> Option<Arc<Observer>> {
    let style = ProgressStyle::with_template("{msg:22} [{bar:30}] {percent}%, {eta} left").ok()?;
    let bar = std::io::stderr().is_terminal().then(|| ProgressBar::new(1))?;
    let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    Some(Arc::new(move |task, done, total| {
        if bar.message() != task {
            bar.reset();
            bar.set_message(task.to_owned());
        }
        bar.set_length(total.max(1));
        bar.set_position(done);
        true
    }))
}
