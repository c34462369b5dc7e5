//! Dynamic int8 (W8A8), and int8 weights with float arithmetic.

use std::sync::Arc;

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{Graph, Model, NodeRef, Result};

use super::calibrator::Calibrator;
use super::encode::{EncodedWeight, Weight, WeightEncoder};
use super::fold_smoothing::is_foldable_norm_output;
use super::norm_chain::estimate_activation_magnitudes;
use super::prepare::{self, Arithmetic};
use super::selection::Selection;
use super::{encode, fold_bias, fold_smoothing, pack, select};
use crate::context::{Context, Pass};
use crate::numerics::{ChannelTransform, Int8Layout, RowStatistics, TransformedWeight};
use crate::ops::QUANTIZED_LINEAR;

/// Dynamic int8 for each MatMul or Gemm whose second input is constant, and for embedding tables.
/// It needs no data.
#[derive(Clone, Default)]
pub struct QuantizeInt8 {
    /// The weights to quantize.
    pub selection: Selection,
    /// Store weights in int8, but compute in float.
    pub weights_only: bool,
    /// Provides activations, for smoothing and for rounding with error feedback.
    pub calibrator: Option<Arc<dyn Calibrator>>,
}

impl Pass for QuantizeInt8 {
    fn name(&self) -> &str {
        "quantize-int8"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        let arithmetic = if self.weights_only { Arithmetic::Float } else { Arithmetic::Int8 };
        let candidates = prepare::run(model, context, &self.selection, arithmetic)?;
        select::run(model, context, candidates, self.weights_only)?;
        context.run_named("pack-projections", model, pack::run)?;
        context.run_named("fold-biases", model, fold_bias::run)?;
        let is_transposed = context.config.capabilities.has_kernels && !self.weights_only;
        encode::run(
            model,
            context,
            &Int8Encoder { weights_only: self.weights_only, is_transposed },
            self.calibrator.as_deref(),
        )?;
        fold_smoothing::run(model, context)
    }
}

struct Int8Encoder {
    weights_only: bool,
    /// Whether every weight is stored as `[N, K]`, and not only embedding tables.
    is_transposed: bool,
}

impl Int8Encoder {
    fn has_bounded_pairs(&self, weight: &Weight) -> bool {
        weight.is_multiplied && !self.weights_only
    }
}

impl WeightEncoder for Int8Encoder {
    fn choose_transform(
        &self,
        graph: &Graph,
        group: &[(&Weight, RowStatistics)],
        measured_norms: Option<&[f64]>,
    ) -> ChannelTransform {
        let mut activations = group.iter().flat_map(|(weight, _)| weight.get_activations(graph));
        let magnitudes = (measured_norms.map(<[f64]>::to_vec))
            .or_else(|| activations.clone().find_map(estimate_activation_magnitudes));
        let is_layer = |node: NodeRef| node.is(QUANTIZED_LINEAR) || node.has_trait(OpTrait::MatMul);
        let is_smoothing_free = self.weights_only
            || measured_norms.is_some()
            || activations.all(|x| is_foldable_norm_output(x, is_layer));
        let statistics = group.iter().map(|(_, statistics)| statistics);
        let transform = ChannelTransform::new(statistics, is_smoothing_free, magnitudes.as_deref());
        match group.iter().any(|(weight, _)| self.has_bounded_pairs(weight)) {
            true => transform.adapt_to_bounded_pairs(),
            false => transform,
        }
    }

    fn corrects_drift(&self) -> bool {
        false
    }

    fn encode(&self, weight: &Weight, transformed: TransformedWeight) -> EncodedWeight {
        let layout = Int8Layout {
            has_bounded_pairs: self.has_bounded_pairs(weight),
            is_transposed: self.is_transposed || weight.is_gathered,
        };
        EncodedWeight::new_int8(transformed, layout)
    }
}
