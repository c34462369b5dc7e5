//! Snapshot tests of passes, on graphs in the text form of [`crate::text`].
//!
//! `UPDATE_EXPECT=1 cargo test -p onnxforge-passes` rewrites the snapshots; review each change.

mod parser;

use std::sync::{Arc, Mutex};

use expect_test::Expect;
pub(crate) use expect_test::expect;
use onnxforge_ir::{Model, Result};
pub(crate) use parser::parse_model;

use crate::{Context, Pass, Pipeline, text};

/// Records the graph that lowering receives, and the reasons for skipped nodes.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<String>>);

impl Recorder {
    fn get_text(&self) -> String {
        self.0.lock().unwrap().clone()
    }

    /// Omits the main graph's inputs, which the test's own text shows.
    fn record(&self, text: &str) {
        let lines = text.split_inclusive('\n').filter(|line| !line.starts_with("input "));
        self.0.lock().unwrap().extend(lines);
    }
}

impl Pass for Recorder {
    fn name(&self) -> &str {
        "record"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        self.record(&text::format_graph(&model.graph));
        for skipped in &context.diagnostics.skipped {
            self.record(&format!("skipped {}: {}\n", skipped.rule, skipped.reason));
        }
        Ok(())
    }
}

fn run_pipeline(pipeline: Pipeline, text: &str) -> String {
    let recorder = Recorder::default();
    match pipeline.then(recorder.clone()).run(&mut parse_model(text)) {
        Ok(_) => recorder.get_text(),
        Err(error) => format!("error: {error}\n"),
    }
}

/// A pipeline with only `passes`, whose names are separated by spaces.
pub(crate) fn select_passes(passes: &str) -> Pipeline {
    Pipeline::default().only(passes.split_whitespace())
}

/// Checks the graph before lowering, or the error.
pub(crate) fn check_pipeline(pipeline: Pipeline, text: &str, expected: Expect) {
    expected.assert_eq(&run_pipeline(pipeline, text));
}

/// Checks the graph after `passes` reach a fixpoint.
pub(crate) fn check_passes(passes: &str, text: &str, expected: Expect) {
    check_pipeline(select_passes(passes), text, expected);
}

/// Checks the graph after raising to `opset`, by default the lowest.
pub(crate) fn check_raised(opset: impl Into<Option<i64>>, text: &str, expected: Expect) {
    check_pipeline(select_passes("").opset(opset), text, expected);
}

/// Checks that `passes` do not change the graph.
#[track_caller]
pub(crate) fn check_unchanged(passes: &str, text: &str) {
    let [before, after] = ["", passes].map(|passes| run_pipeline(select_passes(passes), text));
    assert!(!before.starts_with("error"), "{before}");
    assert_eq!(after.split("skipped ").next(), Some(&*before));
}

/// Checks the graph directly after `pass`, which may be a step of another.
pub(crate) fn check_dump(pipeline: Pipeline, pass: &str, text: &str, expected: Expect) {
    let recorder = Recorder::default();
    let sink = recorder.clone();
    let pipeline = pipeline.dump_after([pass], move |_, dump| sink.record(dump));
    pipeline.run(&mut parse_model(text)).unwrap();
    expected.assert_eq(&recorder.get_text());
}
