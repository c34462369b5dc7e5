//! The difference that is expected from the precision that each graph computes in.

use std::fmt;

use itertools::Itertools;
use onnxforge_ir::{DType, Model, NodeRef, ValueRef};
use schemars::JsonSchema;
use serde::Serialize;

use super::measure::Difference;
use crate::inspect::iter_weights;
use crate::runtime::expand_kernel_calls;

/// The relative error of float rounding.
const FLOAT_TOLERANCE: f64 = 1e-4;
/// Unrelated values with a common offset have 1.41 of this measure, and a constant has 1.
const MAX_ERROR_OVER_DEVIATION: f64 = 0.8;
/// The relative error of logits with their row means, or of audio with its phase, may be this many
/// times the tolerance.
const NONINVARIANT_FACTOR: f64 = 10.0;

/// The coarsest number format that contributes to the difference between two models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// f32 or f64.
    Float,
    /// f16 or bf16.
    Half,
    /// 8-bit weights or activations.
    Int8,
    /// Weights of 4 bits or fewer.
    Int4,
}

/// The thresholds of a comparison.
#[derive(Clone, Copy, Debug, JsonSchema, Serialize)]
pub struct Tolerance {
    /// The rounding noise that the defaults allow for.
    pub precision: Precision,
    /// The largest relative error that passes.
    pub relative_error: f64,
    /// The largest KL divergence of logits. If set, their relative error excludes each row's mean.
    pub kl: Option<f64>,
    #[serde(skip)]
    is_explicit: bool,
}

/// The number of weight elements that are stored in at most 8 bits, and in at most 4.
fn count_quantized_elements(model: &Model) -> [usize; 2] {
    let mut counts = [0; 2];
    for (value, tensor) in iter_weights(model).filter(|(_, tensor)| tensor.len() >= 256) {
        let copy = value.get_single_consumer().filter(|node| node.is("Concat"));
        let operand = copy.and_then(|node| node.output(0)).unwrap_or(value);
        let packed_bits = operand.consumers().find_map(|consumer| {
            consumer.is("com.microsoft::MatMulNBits").then(|| consumer.int("bits").unwrap_or(4))
        });
        let bits = packed_bits
            .filter(|_| tensor.dtype() == DType::U8)
            .map_or(tensor.dtype().bits(), |bits| bits as usize);
        let is_number = !matches!(tensor.dtype(), DType::Bool | DType::String);
        for (count, limit) in counts.iter_mut().zip([8, 4]) {
            *count += if is_number && bits <= limit { tensor.len() } else { 0 };
        }
    }
    counts
}

fn quantizes_activations(node: NodeRef) -> bool {
    match node.op.name() {
        "MatMulNBits" => node.int("accuracy_level") == Some(4),
        "QuantizeLinear" => node.input(0).is_some_and(|input| input.constant().is_none()),
        name => name.starts_with("DynamicQuantize"),
    }
}

impl Precision {
    /// The coarsest precision that `candidate` adds to `original`.
    pub(super) fn detect(original: Option<&Model>, candidate: &Model) -> Self {
        let (original, candidate) =
            (original.map(expand_kernel_calls), expand_kernel_calls(candidate));
        let (original, candidate) = (original.as_deref(), &*candidate);
        let before = original.map(count_quantized_elements).unwrap_or_default();
        let after = count_quantized_elements(candidate);
        let is_half = |value: ValueRef| matches!(value.dtype(), DType::F16 | DType::BF16);
        let casts_to_half =
            |node: NodeRef| node.is("Cast") && matches!(node.int("to"), Some(10 | 16));
        // f16 rounds differently after any rewrite, so it counts even if both models use it.
        let uses_half =
            candidate.graph.nodes().any(casts_to_half) || candidate.graph.values().any(is_half);
        // Any rewrite moves some activations across a rounding boundary, by a whole int8 step.
        let count_operators =
            |model: &Model| model.graph.nodes().map(|node| node.op().to_owned()).counts();
        let requantizes = candidate.graph.nodes().any(quantizes_activations)
            && original
                .is_none_or(|original| count_operators(original) != count_operators(candidate));
        match () {
            _ if after[1] > before[1] => Self::Int4,
            _ if after[0] > before[0] || requantizes => Self::Int8,
            _ if uses_half => Self::Half,
            _ => Self::Float,
        }
    }
}

/// One measure of a difference, with its limit.
pub(super) struct Criterion {
    pub measure: &'static str,
    pub value: f64,
    pub limit: f64,
}

impl Criterion {
    /// `value / limit`; at most 1 passes.
    pub fn get_ratio(&self) -> f64 {
        if self.value == 0.0 { 0.0 } else { self.value / self.limit }
    }
}

impl Tolerance {
    /// `explicit` is the user's bound on the relative error.
    pub(super) fn new(original: Option<&Model>, candidate: &Model, explicit: Option<f64>) -> Self {
        let precision = Precision::detect(original, candidate);
        let (relative_error, kl) = match (explicit, precision) {
            (Some(explicit), _) => (explicit.abs(), None),
            (_, Precision::Float) => (FLOAT_TOLERANCE, None),
            (_, Precision::Half) => (0.02, None),
            (_, Precision::Int8) => (0.2, Some(0.12)),
            (_, Precision::Int4) => (0.5, Some(0.4)),
        };
        Self { precision, relative_error, kl, is_explicit: explicit.is_some() }
    }

    /// The kernels round differently from the function bodies that the original may run, so even
    /// a copy of a quantized model differs from it by int8 noise.
    pub(super) fn for_kernels(self, candidate: &Model) -> Self {
        let absolute = Self::new(None, candidate, None);
        match self.is_explicit || self.precision >= absolute.precision.min(Precision::Int8) {
            true => self,
            false => absolute,
        }
    }

    pub(super) fn allows_float_rounding(&self) -> bool {
        self.relative_error >= FLOAT_TOLERANCE
    }

    /// The criterion that `difference` is closest to failing, or fails by the largest factor.
    pub(super) fn find_worst_criterion(&self, difference: &Difference) -> Criterion {
        let (details, limit) = (&difference.details, self.relative_error);
        let create = |measure, value, limit| Criterion { measure, value, limit };
        if details.defect.is_some() || difference.mismatch_count > 0 {
            return create("mismatch count", f64::INFINITY, 0.0);
        }
        if self.is_explicit {
            return create("relative error", difference.relative_error, limit);
        }
        let error = details.unmasked.get();
        let is_audio = difference.kl.is_none() && self.precision != Precision::Float;
        let mut criteria = Vec::new();
        match details.invariant.map(|invariant| invariant.get()) {
            Some(spectral) if is_audio => {
                criteria.push(create("spectrogram error", spectral, limit))
            }
            Some(centered) if self.kl.is_some() => criteria.extend([
                create("relative error without row means", centered, limit),
                create("relative error", error, NONINVARIANT_FACTOR * limit),
            ]),
            _ => {
                criteria.push(create("relative error", error, limit));
                // A large common offset must not hide that the values are unrelated.
                let is_measurable =
                    details.total.count >= 32 && details.total.get_relative_error() > 2e-3;
                if let Some(ratio) =
                    details.total.get_error_over_deviation().filter(|_| is_measurable)
                {
                    criteria.push(create(
                        "error over standard deviation",
                        ratio,
                        MAX_ERROR_OVER_DEVIATION,
                    ));
                }
            }
        }
        criteria.extend(
            difference.kl.zip(self.kl).map(|(kl, limit)| create("KL divergence", kl, limit)),
        );
        let worst = criteria.into_iter().max_by(|a, b| a.get_ratio().total_cmp(&b.get_ratio()));
        worst.expect("every branch adds a criterion")
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.precision {
            _ if self.is_explicit => "given",
            Precision::Float => "float",
            Precision::Half => "fp16",
            Precision::Int8 => "int8",
            Precision::Int4 => "int4",
        };
        write!(f, "the {name} tolerance (relative error at most {}", self.relative_error)?;
        self.kl.map_or(Ok(()), |kl| write!(f, ", KL divergence of logits at most {kl}"))?;
        f.write_str(")")
    }
}
