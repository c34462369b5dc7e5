//! Calls the kernels with shapes that are nearly valid. Validation may refuse a call, but one that it
//! accepts must run without a panic or an invalid memory access.
#![no_main]

use libfuzzer_sys::arbitrary::Unstructured;
use onnxforge_kernels::attention::{Attention, AttentionAttributes, AttentionInputs, CacheShapes};
use onnxforge_kernels::linear::{Activation, Linear, LinearAttributes, LinearInputs, Norm, LinearWeight, EmbeddingCall, EmbeddingInputs};
use onnxforge_kernels::{Isa, Shape, SingleThread, Tensor};

/// Larger tensors are not allocated. Huge dimensions still occur, beside a zero.
const MAX_ELEMENTS: usize = 1 << 16;

struct OwnedTensor<T> {
    shape: Vec<usize>,
    data: Vec<T>,
}

fn get_view<T>(tensor: &Option<OwnedTensor<T>>) -> Option<Tensor<'_, T>> {
    let tensor = tensor.as_ref()?;
    Tensor::new(&tensor.shape, &tensor.data).ok()
}

fn count_elements(shape: &[usize]) -> Option<usize> {
    let count = shape.iter().fold(1usize, |count, &dim| count.saturating_mul(dim));
    (count <= MAX_ELEMENTS).then_some(count)
}

struct Generator<'a>(Unstructured<'a>);

impl Generator<'_> {
    fn generate_below(&mut self, limit: usize) -> usize {
        self.0.choose_index(limit).unwrap_or(0)
    }

    fn generate_flag(&mut self) -> bool {
        self.generate_below(2) == 1
    }

    fn generate_float(&mut self) -> f32 {
        self.0.arbitrary().unwrap_or(0.0)
    }

    /// Usually `size` itself.
    fn perturb_size(&mut self, size: usize) -> usize {
        let alternatives = [0, 1, size + 1, size.saturating_sub(1), 1 << 31, 1 << 56, usize::MAX];
        alternatives.into_iter().nth_back(255 - self.generate_below(256)).unwrap_or(size)
    }

    /// Usually of `valid_shape`, and filled with a repeating pattern.
    fn generate_tensor<T: Copy>(
        &mut self,
        valid_shape: &[usize],
        convert: fn(u32) -> T,
    ) -> Option<OwnedTensor<T>> {
        let mut shape: Vec<_> = valid_shape.iter().map(|&dim| self.perturb_size(dim)).collect();
        shape.resize(self.perturb_size(shape.len()).min(5), 1);
        let pattern = self.0.arbitrary::<[u32; 3]>().unwrap_or_default().map(convert);
        let data = pattern.into_iter().cycle().take(count_elements(&shape)?).collect();
        Some(OwnedTensor { shape, data })
    }

    fn generate_floats(&mut self, valid_shape: &[usize]) -> Option<OwnedTensor<f32>> {
        self.generate_tensor(valid_shape, f32::from_bits)
    }

    /// Usually present if `is_present`, and usually absent otherwise.
    fn generate_optional(
        &mut self,
        is_present: bool,
        valid_shape: &[usize],
    ) -> Option<OwnedTensor<f32>> {
        (is_present != (self.generate_below(64) == 63))
            .then(|| self.generate_floats(valid_shape))?
    }
}

fn run_call(
    shapes: &[Shape],
    run: impl Fn(Isa, &mut [&mut [f32]]) -> onnxforge_kernels::Result<()>,
) -> Option<()> {
    let buffers = shapes.iter().map(|shape| Some(vec![0.0; count_elements(shape)?]));
    let mut buffers: Vec<_> = buffers.collect::<Option<_>>()?;
    let mut outputs: Vec<_> = buffers.iter_mut().map(Vec::as_mut_slice).collect();
    for isa in Isa::ALL.into_iter().filter(|isa| isa.check_support().is_ok()) {
        run(isa, &mut outputs).expect("a validated call runs");
    }
    Some(())
}

fn fuzz_linear(generator: &mut Generator) -> Option<()> {
    let [rows, depth, first_width, second_width] =
        [80, 140, 70, 40].map(|limit| generator.generate_below(limit));
    let block_size = 16 << generator.generate_below(3);
    let [has_norm, is_gated, has_bias, has_smoothing, has_means, has_beta, has_gate, has_residual] =
        [(); 8].map(|()| generator.generate_flag());
    let width = first_width + second_width;
    let columns = width << usize::from(is_gated);
    let activations = [
        Activation::Relu,
        Activation::Gelu,
        Activation::GeluTanh,
        Activation::Swish { alpha: generator.generate_float() },
    ];
    let layer = Linear::new(LinearAttributes {
        norm: has_norm.then(|| Norm {
            subtracts_mean: generator.generate_flag(),
            epsilon: generator.generate_float(),
        }),
        activation: activations.get(generator.generate_below(5)).copied(),
        is_gated,
        split: match generator.generate_flag() {
            true => [first_width, second_width].map(|width| generator.perturb_size(width)).to_vec(),
            false => Vec::new(),
        },
        outputs_normalized: generator.generate_flag(),
        has_constant_weight: generator.generate_flag(),
    });
    let (padded_depth, scale_block) =
        (depth.next_multiple_of(block_size), 32 << generator.generate_below(4));
    let int4_dims = [columns, padded_depth.div_ceil(scale_block), scale_block / 2];
    let int8_weight = generator.generate_tensor(&[columns, padded_depth], |bits| bits as i8);
    let int4_weight = generator.generate_tensor(&int4_dims, |bits| bits as u8);
    let block_scale = generator.generate_tensor(&int4_dims[..2], |bits| bits as i8);
    let weight = match generator.generate_flag() {
        true => LinearWeight::Int8(get_view(&int8_weight)?),
        false => LinearWeight::Int4 {
            values: get_view(&int4_weight)?,
            block_scale: get_view(&block_scale)?,
        },
    };
    let tensors = [
        (true, &[rows, depth][..]),
        (true, &[columns]),
        (true, &[block_size; 2]),
        (has_bias, &[columns]),
        (has_smoothing, &[depth]),
        (has_means, &[depth]),
        (has_norm, &[depth]),
        (has_norm && has_beta, &[depth]),
        (has_gate, &[rows, width]),
        (has_residual, &[rows, width]),
    ]
    .map(|(is_present, shape)| generator.generate_optional(is_present, shape));
    let [x, weight_scale, rotation, bias, smoothing, means, gamma, beta, gate, residual] =
        tensors.each_ref().map(get_view);
    let (x, weight_scale, rotation) = (x?, weight_scale?, rotation?);
    if generator.generate_below(8) == 7 {
        let indices = generator.generate_tensor(&[rows], |bits| i64::from(bits as i8));
        let indices = get_view(&indices)?;
        let inputs = EmbeddingInputs { indices, weight, weight_scale, rotation, smoothing, means };
        let call = EmbeddingCall::new(inputs, generator.perturb_size(depth)).ok()?;
        return run_call(call.get_output_shapes(), |isa, own| call.run(isa, &SingleThread, own));
    }
    let inputs = LinearInputs {
        x,
        weight,
        weight_scale,
        rotation,
        bias,
        smoothing,
        means,
        gamma,
        beta,
        gate,
        residual,
    };
    let call = layer.as_ref().ok()?.prepare_call(inputs).ok()?;
    run_call(call.get_output_shapes(), |isa, outputs| call.run(isa, &SingleThread, outputs))
}

fn fuzz_attention(generator: &mut Generator) -> Option<()> {
    let [batch, queries, own_keys, past, kv_heads, group, key_size, value_size, pairs] =
        [3, 40, 140, 300, 3, 4, 70, 70, 20].map(|limit| generator.generate_below(limit));
    let [is_cross, has_bias, has_past, has_rotary, has_positions] =
        [(); 5].map(|()| generator.generate_flag());
    let (heads, keys) = (kv_heads * group, if is_cross { own_keys } else { queries });
    let layer = Attention::new(AttentionAttributes {
        head_count: generator.perturb_size(heads),
        kv_head_count: generator.perturb_size(kv_heads),
        scale: generator.generate_float(),
        softcap: if generator.generate_flag() { generator.generate_float() } else { 0.0 },
        is_causal: generator.generate_flag(),
        is_interleaved: generator.generate_flag(),
        mask_fill: generator.generate_float(),
        slices_bias: generator.generate_flag(),
        zeroes_masked_rows: generator.generate_flag(),
        allows_int16: generator.generate_flag(),
        outputs_present: generator.generate_flag(),
    });
    let [key_shape, value_shape] =
        [key_size, value_size].map(|size| match generator.generate_flag() {
            true => vec![batch, keys, kv_heads * size],
            false => vec![batch, kv_heads, keys, size],
        });
    let bias_shape = [batch, heads, queries, keys + if has_past { past } else { 0 }]
        .map(|dim| if generator.generate_flag() { dim } else { 1 });
    let table_shape = if has_positions { &[8, pairs][..] } else { &[batch, queries, pairs] };
    let positions = (has_rotary && has_positions)
        .then(|| generator.generate_tensor(&[batch, queries], |bits| i64::from(bits % 10) - 1))
        .flatten();
    let flags = generator.generate_flag().then(|| generator.generate_tensor(&bias_shape, |bits| bits as u8 & 1)).flatten();
    let tensors = [
        (true, &[batch, queries, heads * key_size][..]),
        (true, &key_shape),
        (true, &value_shape),
        (has_bias, &bias_shape),
        (has_past, &[batch, kv_heads, past, key_size]),
        (has_past, &[batch, kv_heads, past, value_size]),
        (has_rotary, table_shape),
        (has_rotary, table_shape),
    ]
    .map(|(is_present, shape)| generator.generate_optional(is_present, shape));
    let [query, key, value, bias, past_key, past_value, cos, sin] =
        tensors.each_ref().map(get_view);
    let (query, key, value, position_ids) = (query?, key?, value?, get_view(&positions));
    let mask = get_view(&flags);
    let inputs =
        AttentionInputs { query, key, value, bias, mask, past_key, past_value, cos, sin, position_ids };
    let call = if !has_past && generator.generate_flag() {
        let capacity = generator.perturb_size(past + keys);
        let [keys, values] = &[key_size, value_size].map(|size| [batch, kv_heads, capacity, size]);
        let cache = CacheShapes { keys, values, past_length: generator.perturb_size(past) };
        layer.ok()?.prepare_in_place_call(inputs, cache).ok()?
    } else {
        layer.ok()?.prepare_call(inputs).ok()?
    };
    run_call(call.get_output_shapes(), |isa, outputs| call.run(isa, &SingleThread, outputs))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let generator = &mut Generator(Unstructured::new(bytes));
    match generator.generate_flag() {
        true => fuzz_linear(generator),
        false => fuzz_attention(generator),
    };
});
