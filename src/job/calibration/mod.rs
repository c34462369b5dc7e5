//! Running a model in the middle of a pipeline, to observe its activations.

#[cfg(feature = "generate")]
mod generated_text;
#[cfg(feature = "generate")]
mod masked_text;
mod samples;
mod stages;
mod validation;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use onnxforge_ir::{Model, Result, Tensor, ValueId};
use onnxforge_passes::{Calibrator, Executor, Frame, Observer, Pipeline, Target};

use crate::dataset::Dataset;
use crate::runtime::{self, GraphOptimizations, Implementation, Session, TensorMap};
use crate::verify::{Signature, find_main_output, probe};
use samples::Samples;
use stages::StagedExecutor;
pub(super) use validation::validate_data;

/// The number of windows of text that calibration reads or generates.
const WINDOW_COUNT: usize = 64;

/// A [`Calibrator`] that runs the model in ONNX Runtime.
///
/// ```no_run
/// use std::sync::Arc;
/// use onnxforge::{Model, Pipeline, QuantizeStatic, RuntimeCalibrator, Selection};
///
/// let mut model = Model::load("model.onnx")?;
/// let calibrator = Arc::new(RuntimeCalibrator::from_npz(&model, "samples/")?);
/// let pass = QuantizeStatic { selection: Selection::default(), calibrator, percentile: None };
/// Pipeline::default().then(pass).run(&mut model)?;
/// # Ok::<(), onnxforge::Error>(())
/// ```
pub struct RuntimeCalibrator {
    original: Model,
    data: Option<PathBuf>,
    observer: Option<Arc<Observer>>,
    samples: OnceLock<Samples>,
}

impl RuntimeCalibrator {
    /// Calibrates on an `.npz` file with the inputs of `model`, on a directory of them, or on a
    /// text file. Fails if the data is empty, non-finite or constant.
    pub fn from_npz(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        validate_data(model, path.as_ref())?;
        Ok(Self::new_unchecked(model, Some(path.as_ref().to_owned()), None))
    }

    /// Calibrates on text that a language model samples itself, and otherwise on random inputs.
    pub fn from_generated_inputs(model: &Model) -> Self {
        Self::new_unchecked(model, None, None)
    }

    pub(super) fn new_unchecked(
        model: &Model,
        data: Option<PathBuf>,
        observer: Option<Arc<Observer>>,
    ) -> Self {
        Self { original: model.clone(), data, observer, samples: OnceLock::new() }
    }

    /// What a report says about the samples of the executors so far.
    pub(super) fn describe_samples(&self) -> Option<String> {
        self.samples.get().map(|samples| samples.description.clone())
    }
}

impl Calibrator for RuntimeCalibrator {
    fn observe(
        &self,
        model: &Model,
        values: &[ValueId],
        visit: &mut dyn FnMut(usize, &Tensor),
    ) -> Result<()> {
        let mut probed = model.clone();
        let names = probe::expose_values(&mut probed, values);
        // The model has internal operators, which must be lowered before it can run.
        Pipeline::default().target(Target::Ort).only([""; 0]).run(&mut probed)?;
        let mut session =
            Session::new(&probed, GraphOptimizations::Disabled, Implementation::FunctionBodies)?;
        let mut run = |feeds: &TensorMap| {
            let outputs = session.run(feeds)?;
            for (index, name) in names.iter().enumerate() {
                outputs
                    .get(name)
                    .and_then(|value| value.as_tensor())
                    .inspect(|tensor| visit(index, tensor));
            }
            Ok(())
        };
        match &self.data {
            Some(path) => Dataset::open(path, &self.original, WINDOW_COUNT)?
                .iter_samples()
                .try_for_each(|sample| run(&sample?.arrays)),
            None => Signature::infer(&self.original)?.generate_calibration_inputs(&mut run),
        }
    }

    fn create_executor(
        &self,
        mut model: Model,
        values: &[ValueId],
    ) -> Result<(Box<dyn Executor>, Vec<Frame>)> {
        let signature = Signature::infer(&self.original)?;
        let samples = match self.samples.get() {
            Some(samples) => samples,
            None => {
                let samples = Samples::collect(self, &signature)?;
                self.samples.get_or_init(|| samples)
            }
        };
        let mut feeds = samples.feeds.clone();
        StagedExecutor::inline_branches(&mut model, values, &mut feeds)?;
        let executor =
            StagedExecutor::new(model, values, find_main_output(&self.original, &signature))?;
        let frames = executor.create_frames(&feeds);
        Ok((Box::new(executor), frames))
    }
}

pub(super) fn can_generate_inputs(model: &Model) -> bool {
    runtime::load_library().is_ok()
        && Signature::infer(model).and_then(|signature| signature.check_generable()).is_ok()
}
