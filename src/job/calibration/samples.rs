//! The inputs that layerwise calibration runs on. Their activations are held in memory.

use itertools::Itertools;
use onnxforge_ir::{Result, Tensor};

use super::{RuntimeCalibrator, WINDOW_COUNT};
use crate::dataset::{DEFAULT_WINDOW, Dataset};
use crate::report::format::Count;
use crate::runtime::{GraphOptimizations, Implementation, Session, TensorMap};
use crate::verify::Signature;
use crate::verify::signature::Role;

const MAX_TOKEN_COUNT: usize = WINDOW_COUNT * DEFAULT_WINDOW;
const MAX_SAMPLE_COUNT: usize = 512;
const MAX_INPUT_BYTES: usize = 16 << 20;

pub(super) struct Samples {
    pub feeds: Vec<TensorMap>,
    pub description: String,
}

impl Samples {
    pub fn collect(calibrator: &RuntimeCalibrator, signature: &Signature) -> Result<Self> {
        let model = &calibrator.original;
        if let Some(path) = &calibrator.data {
            let dataset = Dataset::open(path, model, WINDOW_COUNT)?;
            let samples = dataset.iter_samples().map_ok(|sample| sample.arrays);
            return Self::take(samples, signature, &format!("from {}", path.display()));
        }
        #[cfg(feature = "generate")]
        if let Some(feeds) = super::generated_text::generate_feeds(calibrator, signature)? {
            return Self::take(
                feeds.into_iter().map(Ok),
                signature,
                "of text that the model generated",
            );
        }
        let mut session =
            Session::new(model, GraphOptimizations::Disabled, Implementation::FunctionBodies)?;
        let samples =
            signature.generate_samples(DEFAULT_WINDOW, &mut |feeds| session.run(feeds))?;
        Self::take(samples.map(Ok), signature, "of random inputs; --calibration takes real ones")
    }

    /// The first samples, up to the limits.
    fn take(
        samples: impl Iterator<Item = Result<TensorMap>>,
        signature: &Signature,
        origin: &str,
    ) -> Result<Self> {
        let (mut feeds, mut token_count, mut byte_count) = (Vec::new(), 0, 0);
        for sample in samples.take(MAX_SAMPLE_COUNT) {
            let sample = sample?;
            let tokens =
                signature.inputs.iter().filter(|input| matches!(input.role, Role::Tokens(_)));
            token_count += tokens
                .filter_map(|input| sample.get(&input.name))
                .map(Tensor::len)
                .max()
                .unwrap_or(0);
            byte_count += sample.values().map(Tensor::byte_len).sum::<usize>();
            feeds.push(sample);
            if token_count >= MAX_TOKEN_COUNT || byte_count >= MAX_INPUT_BYTES {
                break;
            }
        }
        let amount = if token_count > 0 {
            Count(token_count, "token")
        } else {
            Count(feeds.len(), "sample")
        };
        Ok(Self { feeds, description: format!("calibrated on {amount} {origin}") })
    }
}
