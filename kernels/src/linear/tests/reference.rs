//! Random Linear calls, and their results by the specification's formulas in f64.

use std::f64::consts::PI;

use fastrand::Rng;

use crate::Isa;
use crate::linear::{Activation, Linear, LinearAttributes, LinearInputs, LinearWeight, Norm};
use crate::testing::{Expected, OwnedTensor, TestPool, choose, collect_outputs, generate_tensor};

#[derive(Clone)]
pub struct Problem {
    pub attributes: LinearAttributes,
    pub x: OwnedTensor,
    pub weight: OwnedTensor<i8>,
    /// Values and block scales, which replace `weight`.
    pub int4_weight: Option<(OwnedTensor<u8>, OwnedTensor<i8>)>,
    pub weight_scale: OwnedTensor,
    pub rotation: OwnedTensor,
    pub bias: Option<OwnedTensor>,
    pub smoothing: Option<OwnedTensor>,
    pub means: Option<OwnedTensor>,
    pub gamma: Option<OwnedTensor>,
    pub beta: Option<OwnedTensor>,
    pub gate: Option<OwnedTensor>,
    pub residual: Option<OwnedTensor>,
}

impl Problem {
    pub fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let row_count =
            choose(rng, &[0, 1, 1, 2, 3, 5, 6, 7, 8, 9, 14, 15, 16, 17, 23, 33, 64, 67, 140]);
        let depth = choose(rng, &[3, 15, 16, 17, 32, 48, 64, 80, 97, 128, 200, 300, 610]);
        let split: Vec<_> =
            (0..rng.usize(1..=3)).map(|_| choose(rng, &[1, 3, 8, 33, 64, 70])).collect();
        let problem = Self::generate_with_shape(rng, row_count, depth, split);
        if seed.is_multiple_of(2) { problem } else { problem.with_int4_weight(rng) }
    }

    pub fn generate_with_shape(
        rng: &mut Rng,
        row_count: usize,
        depth: usize,
        split: Vec<usize>,
    ) -> Self {
        let (block_size, is_gated) = (choose(rng, &[16, 32, 64]), rng.bool());
        let width: usize = split.iter().sum();
        let column_count = width << usize::from(is_gated);
        let norm = rng.bool().then(|| Norm { subtracts_mean: rng.bool(), epsilon: 1e-3 });
        let activations = [
            Activation::Relu,
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::Swish { alpha: 1.702 },
        ];
        let mut previous = 0;
        let weight =
            OwnedTensor::from_fn(&[column_count, depth.next_multiple_of(block_size)], |index| {
                let partner = if index % 2 == 0 { 0 } else { previous };
                previous = rng.i32(-127..=127).clamp(-127 - partner, 127 - partner);
                previous as i8
            });
        let diagonal = generate_tensor(rng, &[block_size]).data;
        let rotation = OwnedTensor::from_fn(&[block_size; 2], |index| {
            let (row, column) = (index / block_size, index % block_size);
            diagonal[row] * 0.25 * (-1f32).powi((row & column).count_ones() as i32)
        });
        let generate_optional =
            |rng: &mut Rng, shape: &[usize]| rng.bool().then(|| generate_tensor(rng, shape));
        Self {
            attributes: LinearAttributes {
                norm,
                activation: activations.get(rng.usize(..6)).copied(),
                is_gated,
                split,
                outputs_normalized: norm.is_some() && rng.bool(),
                has_constant_weight: rng.bool(),
            },
            x: generate_tensor(rng, &[1, row_count, depth]),
            weight,
            int4_weight: None,
            weight_scale: OwnedTensor::from_fn(&[column_count], |_| 0.01 * rng.f32()),
            rotation,
            bias: generate_optional(rng, &[column_count]),
            smoothing: generate_optional(rng, &[depth]),
            means: generate_optional(rng, &[depth, 1]),
            gamma: norm.map(|_| generate_tensor(rng, &[depth])),
            beta: norm.and_then(|_| generate_optional(rng, &[depth])),
            gate: generate_optional(rng, &[1, row_count, width]),
            residual: generate_optional(rng, &[1, row_count, width]),
        }
    }

    pub fn with_int4_weight(mut self, rng: &mut Rng) -> Self {
        let (block_size, shape) = (choose(rng, &[32, 32, 64, 128, 256]), &self.weight.shape);
        let dims = [shape[0], shape[1].div_ceil(block_size), block_size / 2];
        let values = OwnedTensor::from_fn(&dims, |_| rng.u8(..));
        self.int4_weight = Some((values, OwnedTensor::from_fn(&dims[..2], |_| rng.i8(..))));
        self.weight_scale.data.iter_mut().for_each(|scale| *scale /= 8.0);
        self
    }

    pub fn get_weight(&self, column: usize, k: usize) -> f64 {
        let Some((values, scales)) = &self.int4_weight else {
            return self.weight.data[column * self.weight.shape[1] + k].into();
        };
        let index = 2 * column * values.shape[1] * values.shape[2] + k;
        let value = values.data[index / 2] >> (index % 2 * 4) & 15;
        (f64::from(value) - 8.0) * f64::from(scales.data[index / 2 / values.shape[2]])
    }

    pub fn get_inputs(&self) -> LinearInputs<'_> {
        LinearInputs {
            x: self.x.view(),
            weight: match &self.int4_weight {
                Some((values, scales)) => {
                    LinearWeight::Int4 { values: values.view(), block_scale: scales.view() }
                }
                None => LinearWeight::Int8(self.weight.view()),
            },
            weight_scale: self.weight_scale.view(),
            rotation: self.rotation.view(),
            bias: self.bias.as_ref().map(OwnedTensor::view),
            smoothing: self.smoothing.as_ref().map(OwnedTensor::view),
            means: self.means.as_ref().map(OwnedTensor::view),
            gamma: self.gamma.as_ref().map(OwnedTensor::view),
            beta: self.beta.as_ref().map(OwnedTensor::view),
            gate: self.gate.as_ref().map(OwnedTensor::view),
            residual: self.residual.as_ref().map(OwnedTensor::view),
        }
    }

    pub fn run_layer(&self, layer: &Linear, isa: Isa, thread_count: usize) -> Vec<Vec<f32>> {
        let call = layer.prepare_call(self.get_inputs()).unwrap();
        let pool = TestPool { thread_count };
        collect_outputs(call.get_output_shapes(), |outputs| call.run(isa, &pool, outputs))
    }

    pub fn run_kernel(&self, isa: Isa, thread_count: usize) -> Vec<Vec<f32>> {
        self.run_layer(&Linear::new(self.attributes.clone()).unwrap(), isa, thread_count)
    }

    pub fn compute_expected(&self) -> Vec<Vec<Expected>> {
        let LinearAttributes { activation, is_gated, ref split, outputs_normalized, .. } =
            self.attributes;
        let width: usize = split.iter().sum();
        let mut outputs = vec![Vec::new(); split.len() + usize::from(outputs_normalized)];
        for (row_index, x) in self.x.data.chunks(self.x.shape[2]).enumerate() {
            let normalized = self.normalize_row(x);
            let products = self.multiply_row(&normalized);
            let mut results = (0..width).map(|column| {
                let Expected { mut value, mut tolerance } = products[column];
                // No activation has a slope above 1.2.
                (value, tolerance) = (apply_activation(activation, value), 1.2 * tolerance);
                if is_gated {
                    let factor = products[width + column];
                    tolerance = tolerance * factor.value.abs()
                        + (value.abs() + tolerance) * factor.tolerance;
                    value *= factor.value;
                }
                let index = row_index * width + column;
                value = value * get_element(&self.gate, index, 1.0)
                    + get_element(&self.residual, index, 0.0);
                Expected { value, tolerance: tolerance + 1e-6 * (1.0 + value.abs()) }
            });
            for (output, &width) in outputs.iter_mut().zip(split) {
                output.extend(results.by_ref().take(width));
            }
            if outputs_normalized {
                outputs[split.len()]
                    .extend(normalized.iter().map(|&value| Expected { value, tolerance: 1e-5 }));
            }
        }
        outputs
    }

    fn normalize_row(&self, x: &[f32]) -> Vec<f64> {
        let x: Vec<f64> = x.iter().map(|&value| value.into()).collect();
        let Some(norm) = self.attributes.norm else { return x };
        let depth = x.len() as f64;
        let mean = if norm.subtracts_mean { x.iter().sum::<f64>() / depth } else { 0.0 };
        let variance = x.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / depth;
        let deviation = (variance + f64::from(norm.epsilon)).sqrt();
        let normalize = |k| {
            (x[k] - mean) / deviation * get_element(&self.gamma, k, 1.0)
                + get_element(&self.beta, k, 0.0)
        };
        (0..x.len()).map(normalize).collect()
    }

    /// The row before the activation. An element that f32 may round the other way widens the tolerance.
    fn multiply_row(&self, normalized: &[f64]) -> Vec<Expected> {
        let (block_size, padded_depth) = (self.rotation.shape[0], self.weight.shape[1]);
        let (mut smoothed, mut shift) = (vec![0.0; padded_depth], 0.0);
        for (k, value) in normalized.iter().enumerate() {
            smoothed[k] = value * get_element(&self.smoothing, k, 1.0);
            shift += smoothed[k] * get_element(&self.means, k, 0.0);
        }
        let rotate = |k: usize| {
            let column = self.rotation.data[k % block_size..].iter().step_by(block_size);
            smoothed[k - k % block_size..].iter().zip(column).map(|(x, &r)| x * f64::from(r)).sum()
        };
        let rotated: Vec<f64> = (0..padded_depth).map(rotate).collect();
        let group_size = if self.int4_weight.is_some() { 32 } else { padded_depth };
        let get_scale = |group: &[f64]| {
            group.iter().fold(f64::MIN_POSITIVE, |absmax, value| absmax.max(value.abs())) / 127.0
        };
        let scales: Vec<f64> = rotated.chunks(group_size).map(get_scale).collect();
        let compute_column = |column| {
            let (mut sum, mut slack) = (0.0, 0.0);
            for (k, value) in rotated.iter().enumerate() {
                let scale = scales[k / group_size];
                let (exact, weight) = (value / scale, scale * self.get_weight(column, k));
                sum += exact.round_ties_even() * weight;
                slack += if (exact.fract().abs() - 0.5).abs() < 1e-3 { weight.abs() } else { 0.0 };
            }
            let factor = f64::from(self.weight_scale.data[column]);
            let value = sum * factor + shift + get_element(&self.bias, column, 0.0);
            Expected { value, tolerance: slack * factor + 1e-5 * (1.0 + value.abs()) }
        };
        (0..self.weight.shape[0]).map(compute_column).collect()
    }
}

fn get_element(tensor: &Option<OwnedTensor>, index: usize, default: f64) -> f64 {
    tensor.as_ref().map_or(default, |tensor| tensor.data[index].into())
}

pub fn apply_activation(activation: Option<Activation>, v: f64) -> f64 {
    match activation {
        None => v,
        Some(Activation::Relu) => v.max(0.0),
        Some(Activation::Gelu) => v * compute_normal_cdf(v),
        Some(Activation::GeluTanh) => {
            0.5 * v * (1.0 + ((2.0 / PI).sqrt() * (v + 0.044715 * v.powi(3))).tanh())
        }
        Some(Activation::Swish { alpha }) => v / (1.0 + (-f64::from(alpha) * v).exp()),
    }
}

/// Φ(v) = 1/2 + φ(v) · (v + v³/3 + v⁵/(3·5) + …).
fn compute_normal_cdf(v: f64) -> f64 {
    let v = v.clamp(-8.0, 8.0);
    let terms = (1..)
        .scan(v, |term, n| Some(std::mem::replace(term, *term * v * v / f64::from(2 * n + 1))));
    let series: f64 = terms.take_while(|term| term.abs() > 1e-12).sum();
    0.5 + series * (-0.5 * v * v).exp() / (2.0 * PI).sqrt()
}
