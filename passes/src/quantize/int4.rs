//! 4-bit weights in blocks, with 8-bit activations (W4A8).

use std::sync::Arc;

use onnxforge_ir::{Error, Graph, Model, Result};

use super::calibrator::Calibrator;
use super::encode::{EncodedWeight, Weight, WeightEncoder};
use super::prepare::{self, Arithmetic};
use super::selection::Selection;
use super::{encode, fold_smoothing, pack, precision, select};
use crate::context::{Context, Pass};
use crate::diagnostics::{Category, RuleKind};
use crate::numerics::{ChannelTransform, Int4Weight, Int8Layout, RowStatistics, TransformedWeight};
use crate::ops::Encoding;

const INT4_MATMUL: RuleKind = Category::Quantization.kind("int4-matmul", "MatMul or Gemm in int4");

/// 4-bit weights for each MatMul or Gemm whose second input is constant. Vocabulary heads and
/// embedding tables, which are the most sensitive, get 8 bits.
#[derive(Clone)]
pub struct QuantizeInt4 {
    /// The weights to quantize.
    pub selection: Selection,
    /// The number of weights that share a scale: 16, 32, 64, 128 or 256.
    pub block_size: usize,
    /// Provides activations, for smoothing and for rounding with error feedback.
    pub calibrator: Option<Arc<dyn Calibrator>>,
    /// Which other weights get 8 bits.
    pub size_budget: SizeBudget,
}

/// How an int4 model trades size for accuracy.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeBudget {
    /// Store vocabulary heads and embedding tables in 4 bits too.
    pub has_int4_tables: bool,
    /// The bytes to spend on 8 bits for the most sensitive weights. `None` gives 8 bits to a tenth
    /// of the weights, in the first and the last layers.
    pub extra_bytes: Option<u64>,
}

impl Default for QuantizeInt4 {
    fn default() -> Self {
        Self {
            selection: Selection::default(),
            block_size: 32,
            calibrator: None,
            size_budget: SizeBudget::default(),
        }
    }
}

impl Pass for QuantizeInt4 {
    fn name(&self) -> &str {
        "quantize-int4"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        if ![16, 32, 64, 128, 256].contains(&self.block_size) {
            return Err(Error::Usage("the block size is 16, 32, 64, 128 or 256".into()));
        }
        let arithmetic = Arithmetic::Int4 { block_size: self.block_size };
        let candidates = prepare::run(model, context, &self.selection, arithmetic)?;
        select::run(model, context, candidates, false)?;
        let SizeBudget { has_int4_tables, extra_bytes } = self.size_budget;
        let (encoder, calibrator) = (
            Int4Encoder { block_size: self.block_size, has_int4_tables },
            self.calibrator.as_deref(),
        );
        precision::assign_int8(model, context, &encoder, calibrator, extra_bytes)?;
        context.run_named("pack-projections", model, pack::run)?;
        encode::run(model, context, &encoder, calibrator)?;
        fold_smoothing::run(model, context)
    }
}

pub(super) struct Int4Encoder {
    block_size: usize,
    has_int4_tables: bool,
}

impl Int4Encoder {
    pub fn needs_int8(&self, weight: &Weight) -> bool {
        weight.keeps_int8
            || !self.has_int4_tables && (weight.is_gathered || weight.is_vocabulary_head())
    }

    /// How much larger `weight` is in int8 than in int4.
    pub fn count_int8_extra_bytes(&self, weight: &Weight) -> u64 {
        let rows = weight.matrix.rows().next_multiple_of(16);
        let int4_bytes = rows.div_ceil(self.block_size) * (self.block_size / 2 + 1);
        (rows.saturating_sub(int4_bytes) * weight.matrix.columns()) as u64
    }
}

impl WeightEncoder for Int4Encoder {
    fn choose_transform(
        &self,
        _: &Graph,
        group: &[(&Weight, RowStatistics)],
        measured_norms: Option<&[f64]>,
    ) -> ChannelTransform {
        let transform = ChannelTransform::new(
            group.iter().map(|(_, statistics)| statistics),
            true,
            measured_norms,
        );
        match group.iter().all(|(weight, _)| self.needs_int8(weight) && weight.is_multiplied) {
            true => transform.adapt_to_bounded_pairs(),
            false => transform,
        }
    }

    fn corrects_drift(&self) -> bool {
        true
    }

    fn encode(&self, weight: &Weight, transformed: TransformedWeight) -> EncodedWeight {
        if self.needs_int8(weight) {
            let layout =
                Int8Layout { has_bounded_pairs: weight.is_multiplied, is_transposed: true };
            return EncodedWeight::new_int8(transformed, layout);
        }
        let Int4Weight { transformed, values, block_scales, scales } =
            Int4Weight::new(transformed, self.block_size);
        let encoding = Encoding::Int4 { block_size: self.block_size as i64 };
        EncodedWeight {
            encoding,
            kind: INT4_MATMUL,
            transformed,
            values,
            scales,
            block_scales: Some(block_scales),
            int8_layout: None,
        }
    }
}
