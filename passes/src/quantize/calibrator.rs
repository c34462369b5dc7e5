use onnxforge_ir::{Model, Result, Tensor, ValueId};
use rustc_hash::FxHashMap;

/// Runs a model on sample inputs, for a pass that needs to see activations. The models that it is
/// given are in the form that passes see.
pub trait Calibrator: Send + Sync {
    /// Calls `visit` with the index and the tensor of each of `values`, for each sample in turn. They
    /// belong to the main graph.
    fn observe(
        &self,
        model: &Model,
        values: &[ValueId],
        visit: &mut dyn FnMut(usize, &Tensor),
    ) -> Result<()>;

    /// Prepares to run `model` from one layer to the next, with access to `values`, which may belong
    /// to branches. Also returns a frame with the inputs of each sample.
    fn create_executor(
        &self,
        model: Model,
        values: &[ValueId],
    ) -> Result<(Box<dyn Executor>, Vec<Frame>)>;
}

/// The live values of one run of a model, by the keys of [`Executor::get_key`].
pub type Frame = FxHashMap<ValueId, Tensor>;

/// Advances any number of runs of one model in lockstep.
pub trait Executor {
    /// The key of `value` in a frame, or `None` if the samples do not reach it.
    fn get_key(&self, value: ValueId) -> Option<ValueId>;

    /// Runs the nodes that the value of `key` still depends on, and removes the values that no
    /// remaining node reads.
    fn advance(&mut self, key: ValueId, frames: &mut [Frame]) -> Result<()>;

    /// Skips the producer of `key`, whose value the caller has put into every frame.
    fn skip_producer(&mut self, key: ValueId);

    /// Completes the runs, and returns how far the outputs of each variant are from those of
    /// `references`. A variant consists of as many frames as `references`.
    fn measure_divergences(&mut self, references: &[Frame], variants: &[Frame])
    -> Result<Vec<f64>>;
}
