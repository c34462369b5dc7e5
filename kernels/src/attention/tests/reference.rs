//! Random Attention calls, and their results by the specification's formulas in f64.

use fastrand::Rng;

use crate::Isa;
use crate::attention::{Attention, AttentionAttributes, AttentionInputs, CacheShapes};
use crate::testing::{Expected, OwnedTensor, TestPool, choose, collect_outputs, generate_tensor};

#[derive(Clone)]
pub struct Problem {
    pub attributes: AttentionAttributes,
    pub query: OwnedTensor,
    /// Keys, then values.
    pub new: [OwnedTensor; 2],
    pub past: [Option<OwnedTensor>; 2],
    pub bias: Option<OwnedTensor>,
    pub cos: Option<OwnedTensor>,
    pub sin: Option<OwnedTensor>,
    pub position_ids: Option<OwnedTensor<i64>>,
}

impl Problem {
    /// Self-attention with two query heads to one key head of size 16, and no optional input.
    pub fn generate_plain(rng: &mut Rng, batch_size: usize, length: usize) -> Self {
        Self {
            attributes: AttentionAttributes {
                head_count: 2,
                kv_head_count: 1,
                scale: 1.0,
                ..Default::default()
            },
            query: generate_tensor(rng, &[batch_size, length, 32]),
            new: [(); 2].map(|()| generate_tensor(rng, &[batch_size, length, 16])),
            past: [None, None],
            bias: None,
            cos: None,
            sin: None,
            position_ids: None,
        }
    }

    pub fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (batch_size, kv_head_count) = (choose(rng, &[0, 1, 1, 1, 2, 2, 3]), rng.usize(1..=2));
        let head_count = kv_head_count * choose(rng, &[1, 1, 2, 3, 7]);
        let query_count = choose(rng, &[0, 1, 1, 1, 2, 3, 7, 16, 17, 50, 70]);
        let new_length = if rng.bool() { query_count } else { choose(rng, &[0, 1, 5, 64, 131]) };
        let past_length = rng.bool().then(|| choose(rng, &[0, 1, 63, 64, 130, 255, 300]));
        let key_count = new_length + past_length.unwrap_or(0);
        let sizes = [(); 2].map(|()| choose(rng, &[1, 2, 7, 8, 16, 19, 32, 64, 77]));
        let attributes = AttentionAttributes {
            head_count,
            kv_head_count,
            scale: 6.0 / (sizes[0] as f32).sqrt(),
            softcap: choose(rng, &[0.0, 0.0, 0.0, 3.0]),
            is_causal: query_count <= key_count && rng.bool(),
            is_interleaved: rng.bool(),
            mask_fill: 0.0,
            slices_bias: rng.bool(),
            zeroes_masked_rows: rng.bool(),
            allows_int16: rng.bool(),
            outputs_present: rng.bool(),
        };
        let has_cache = past_length.is_some() || attributes.outputs_present;
        let new = sizes.map(|size| {
            let batch = if has_cache || rng.bool() { batch_size } else { 1 };
            match rng.bool() {
                true => generate_tensor(rng, &[batch, new_length, kv_head_count * size]),
                false => generate_tensor(rng, &[batch, kv_head_count, new_length, size]),
            }
        });
        let past = sizes.map(|size| {
            Some(generate_tensor(rng, &[batch_size, kv_head_count, past_length?, size]))
        });
        let bias_width =
            key_count + if attributes.slices_bias { choose(rng, &[0, 1, 70]) } else { 0 };
        let bias = (rng.usize(..4) > 0)
            .then(|| generate_bias(rng, [batch_size, head_count, query_count, bias_width]));
        let query = generate_tensor(rng, &[batch_size, query_count, head_count * sizes[0]]);
        let mut problem =
            Self { attributes, query, new, past, bias, cos: None, sin: None, position_ids: None };
        if new_length == query_count && rng.bool() {
            let tokens = [choose(rng, &[1, batch_size]), query_count];
            let pair_count = sizes[0] / choose(rng, &[2, 2, 4]);
            problem.position_ids =
                rng.bool().then(|| OwnedTensor::from_fn(&tokens, |_| rng.i64(0..9)));
            let rows = if problem.position_ids.is_some() { &[9][..] } else { &tokens };
            let angles = generate_tensor(rng, &[rows, &[pair_count]].concat());
            [problem.cos, problem.sin] = [f32::cos, f32::sin].map(|function| {
                Some(OwnedTensor::from_fn(&angles.shape, |i| function(3.0 * angles.data[i])))
            });
        }
        problem
    }

    pub fn get_inputs(&self) -> AttentionInputs<'_> {
        AttentionInputs {
            query: self.query.view(),
            key: self.new[0].view(),
            value: self.new[1].view(),
            bias: self.bias.as_ref().map(OwnedTensor::view),
            mask: None,
            past_key: self.past[0].as_ref().map(OwnedTensor::view),
            past_value: self.past[1].as_ref().map(OwnedTensor::view),
            cos: self.cos.as_ref().map(OwnedTensor::view),
            sin: self.sin.as_ref().map(OwnedTensor::view),
            position_ids: self.position_ids.as_ref().map(OwnedTensor::view),
        }
    }

    pub fn run_kernel(&self, isa: Isa, thread_count: usize) -> Vec<Vec<f32>> {
        let call =
            Attention::new(self.attributes).unwrap().prepare_call(self.get_inputs()).unwrap();
        let pool = TestPool { thread_count };
        collect_outputs(call.get_output_shapes(), |outputs| call.run(isa, &pool, outputs))
    }

    /// Appends the past in random pieces to a cache that starts with NaN, and then runs the call.
    pub fn run_in_place(&self, isa: Isa, rng: &mut Rng) -> Vec<f32> {
        let past = self.past.each_ref().map(|past| past.as_ref().unwrap());
        let &[batch_size, head_count, past_length, key_size] = &past[0].shape[..] else { panic!() };
        let new_length = self.new[0].shape[self.new[0].shape.len() - 2];
        let capacity = (past_length + new_length + rng.usize(..3)).max(2);
        let shapes = past.map(|past| [batch_size, head_count, capacity, past.shape[3]]);
        let [mut keys, mut values] = shapes.map(|shape| vec![f32::NAN; shape.iter().product()]);
        let pool = TestPool { thread_count: rng.usize(1..=16) };
        let mut run = |problem: &Self, past_length| {
            let cache = CacheShapes { keys: &shapes[0], values: &shapes[1], past_length };
            let layer = Attention::new(problem.attributes).unwrap();
            let call = layer.prepare_in_place_call(problem.get_inputs(), cache).unwrap();
            let mut output = vec![7e7; call.get_output_shapes()[0].iter().product()];
            call.run(isa, &pool, &mut [&mut output, &mut keys, &mut values]).unwrap();
            output
        };
        let mut start = 0;
        while start < past_length {
            let length = choose(rng, &[1, 2, 3, 9, 70]).min(past_length - start);
            let new = past.map(|past| {
                let size = past.shape[3];
                OwnedTensor::from_fn(&[batch_size, head_count, length, size], |index| {
                    let (head, offset) = (index / (length * size), index % (length * size));
                    past.data[(head * past_length + start) * size + offset]
                })
            });
            let query =
                generate_tensor(rng, &[batch_size, 0, self.attributes.head_count * key_size]);
            let plain = Self::generate_plain(rng, 0, 0);
            run(&Self { attributes: self.attributes, query, new, ..plain }, start);
            start += length;
        }
        run(&Self { past: [None, None], ..self.clone() }, past_length)
    }

    pub fn compute_expected(&self) -> Vec<Vec<Expected>> {
        let AttentionAttributes { head_count, kv_head_count, .. } = self.attributes;
        // Values are within ±1. In i16, each of a tile's 64 weights may be off by 1/64,000 of their sum.
        let tolerance = if self.attributes.allows_int16 { 1e-3 } else { 1e-5 };
        let mut outputs = vec![Vec::new(); 3];
        for batch in 0..self.query.shape[0] {
            let heads: Vec<_> = (0..kv_head_count)
                .map(|head| [0, 1].map(|operand| self.concatenate_cache(operand, batch, head)))
                .collect();
            for (operand, head) in heads.iter().flat_map(|head| head.iter().enumerate()) {
                outputs[1 + operand].extend(
                    head.iter().flatten().map(|&value| Expected { value, tolerance: 1e-6 }),
                );
            }
            for query_index in 0..self.query.shape[1] {
                for head in 0..head_count {
                    let [keys, values] = &heads[head / (head_count / kv_head_count)];
                    let weights = self.compute_weights([batch, head, query_index], keys);
                    for column in 0..get_head_size(&self.new[1], kv_head_count) {
                        let value = weights.iter().zip(values).map(|(p, v)| p * v[column]).sum();
                        outputs[0].push(Expected { value, tolerance });
                    }
                }
            }
        }
        outputs.truncate(if self.attributes.outputs_present { 3 } else { 1 });
        outputs
    }

    fn compute_weights(
        &self,
        [batch, head, query_index]: [usize; 3],
        keys: &[Vec<f64>],
    ) -> Vec<f64> {
        let AttentionAttributes { head_count, scale, softcap, is_causal, .. } = self.attributes;
        let get_bias = |key_index| {
            let index = [batch, head, query_index, key_index];
            self.bias.as_ref().map_or(0.0, |bias| f64::from(bias.data[get_offset(bias, &index)]))
        };
        if self.attributes.zeroes_masked_rows
            && (0..keys.len()).all(|index| get_bias(index) == f64::NEG_INFINITY)
        {
            return vec![0.0; keys.len()];
        }
        let query = get_vector(&self.query, head_count, [batch, head, query_index]);
        let query = self.rotate_vector(query, batch, query_index);
        let compute_score = |(key_index, key): (usize, &Vec<f64>)| {
            if is_causal && key_index + self.query.shape[1] > query_index + keys.len() {
                return f64::NEG_INFINITY;
            }
            let score = f64::from(scale) * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
            let cap = f64::from(softcap);
            let score = if cap > 0.0 { cap * (score / cap).tanh() } else { score };
            score + get_bias(key_index)
        };
        let scores: Vec<f64> = keys.iter().enumerate().map(compute_score).collect();
        let maximum = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - maximum).exp()).sum();
        scores.iter().map(|score| (score - maximum).exp() / total).collect()
    }

    fn concatenate_cache(&self, operand: usize, batch: usize, head: usize) -> Vec<Vec<f64>> {
        let (head_count, new) = (self.attributes.kv_head_count, &self.new[operand]);
        let past = self.past[operand].iter().flat_map(|past| {
            (0..past.shape[2]).map(move |index| get_vector(past, head_count, [batch, head, index]))
        });
        let new = (0..new.shape[new.shape.len() - 2]).map(|index| {
            let vector = get_vector(new, head_count, [batch, head, index]);
            if operand == 0 { self.rotate_vector(vector, batch, index) } else { vector }
        });
        past.chain(new).collect()
    }

    fn rotate_vector(&self, mut vector: Vec<f64>, batch: usize, index: usize) -> Vec<f64> {
        let (Some(cos), Some(sin)) = (&self.cos, &self.sin) else { return vector };
        let pair_count = *cos.shape.last().unwrap();
        for pair in 0..pair_count {
            let offset = match &self.position_ids {
                Some(ids) => {
                    get_offset(cos, &[ids.data[get_offset(ids, &[batch, index])] as usize, pair])
                }
                None => get_offset(cos, &[batch, index, pair]),
            };
            let (cos, sin) = (f64::from(cos.data[offset]), f64::from(sin.data[offset]));
            let (i, j) = match self.attributes.is_interleaved {
                true => (2 * pair, 2 * pair + 1),
                false => (pair, pair + pair_count),
            };
            (vector[i], vector[j]) =
                (vector[i] * cos - vector[j] * sin, vector[i] * sin + vector[j] * cos);
        }
        vector
    }
}

/// Each row keeps a window of keys, which may be empty, and masks the rest.
fn generate_bias(rng: &mut Rng, score_dims: [usize; 4]) -> OwnedTensor {
    let mut shape = score_dims.map(|dim| if rng.bool() { dim } else { 1 });
    shape[3] = choose(rng, &[1, score_dims[3], score_dims[3], score_dims[3]]);
    let (masked, amplitude) =
        (choose(rng, &[f32::MIN, f32::NEG_INFINITY]), choose(rng, &[0.0, 2.0]));
    let (mut window, varies_by_row) = (0..0, rng.bool());
    OwnedTensor::from_fn(&shape, |index| {
        if index == 0 || varies_by_row && index % shape[3] == 0 {
            window = choose(rng, &[0, 0, 3, 70])..choose(rng, &[2, 60, 1000, 1000]);
        }
        if window.contains(&(index % shape[3])) { amplitude * rng.f32() } else { masked }
    })
}

/// With broadcasting.
fn get_offset<T>(tensor: &OwnedTensor<T>, index: &[usize]) -> usize {
    tensor
        .shape
        .iter()
        .zip(index)
        .fold(0, |offset, (&dim, &i)| offset * dim + if dim == 1 { 0 } else { i })
}

fn get_head_size(tensor: &OwnedTensor, head_count: usize) -> usize {
    tensor.shape.get(3).copied().unwrap_or(tensor.shape[2] / head_count)
}

fn get_vector(
    tensor: &OwnedTensor,
    head_count: usize,
    [batch, head, index]: [usize; 3],
) -> Vec<f64> {
    let size = get_head_size(tensor, head_count);
    let start = match tensor.shape.len() {
        3 => get_offset(tensor, &[batch, index, head * size]),
        _ => get_offset(tensor, &[batch, head, index, 0]),
    };
    tensor.data[start..][..size].iter().map(|&value| value.into()).collect()
}
