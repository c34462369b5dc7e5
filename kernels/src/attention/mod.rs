//! The `AttentionV1` and `InPlaceAttentionV1` kernels: scaled dot-product attention, in memory linear in
//! the sequence length.
//!
//! B is the batch, S the queries, L the new keys, P the cached ones, and T = P + L. N and M count the
//! query and key heads, and H and W are the head sizes of keys and values. The S · N / M query
//! vectors that share a key head are its *rows*, ordered by query and then by head.

mod bias;
mod cache;
mod chunk;
mod decode;
mod dot;
mod matmul;
mod operands;
mod packing;
mod panel;
mod prefill;
mod rotary;
mod softmax;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

pub use self::cache::CacheShapes;

use self::bias::Bias;
use self::cache::{Cache, CacheLayout};
use self::operands::{Outputs, Sequence};
use self::rotary::Rotary;
use crate::error::{Result, bail, ensure};
use crate::isa::dispatch;
use crate::tensor::{check_outputs, count_elements};
use crate::{Isa, Shape, SingleThread, Tensor, ThreadPool};

/// Up to this many rows, vectors along the head are faster than a row in each lane.
const MAX_DECODE_ROWS: usize = 6;
/// With fewer new keys, a parallel region to append them costs more than it saves.
const MIN_PARALLEL_APPEND_LENGTH: usize = 8;

/// What is fixed for all calls of one layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionAttributes {
    /// N.
    pub head_count: usize,
    /// M, which divides N.
    pub kv_head_count: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// If positive, scores become `softcap · tanh(scores / softcap)` before the bias.
    pub softcap: f32,
    /// Query i attends only to keys j ≤ i + T − S.
    pub is_causal: bool,
    /// Rotary pairs are neighbours, and not half the rotated width apart.
    pub is_interleaved: bool,
    /// The bias of the keys that [`AttentionInputs::mask`] hides.
    pub mask_fill: f32,
    /// The bias may have more than T columns, of which the first T are used.
    pub slices_bias: bool,
    /// A row whose bias is −∞ for all T keys gives zeros, and not NaN.
    pub zeroes_masked_rows: bool,
    /// Permits 16-bit integer matrix multiplications.
    pub allows_int16: bool,
    /// Adds the keys and values of all T positions as outputs.
    pub outputs_present: bool,
}

/// The tensors of one call.
#[derive(Clone, Copy, Debug)]
pub struct AttentionInputs<'a> {
    /// `[B, S, N·H]`.
    pub query: Tensor<'a>,
    /// `[B, L, M·H]` or `[B, M, L, H]`. Without a cache, the batch may be 1.
    pub key: Tensor<'a>,
    /// `[B, L, M·W]` or `[B, M, L, W]`. Without a cache, the batch may be 1.
    pub value: Tensor<'a>,
    /// `[B or 1, N or 1, S or 1, T or 1]`.
    pub bias: Option<Tensor<'a>>,
    /// In place of `bias`, which is then 0 where this is not, and `mask_fill` elsewhere.
    pub mask: Option<Tensor<'a, u8>>,
    /// `[B, M, P, H]`.
    pub past_key: Option<Tensor<'a>>,
    /// `[B, M, P, W]`.
    pub past_value: Option<Tensor<'a>>,
    /// `[positions, R/2]`, or `[B or 1, S, R/2]` without `position_ids`.
    pub cos: Option<Tensor<'a>>,
    /// As `cos`.
    pub sin: Option<Tensor<'a>>,
    /// `[B or 1, S]`.
    pub position_ids: Option<Tensor<'a, i64>>,
}

/// One layer. It may be called from several threads at once.
#[derive(Debug)]
pub struct Attention {
    attributes: AttentionAttributes,
}

/// A call whose inputs have been validated.
#[derive(Debug)]
pub struct AttentionCall<'a> {
    attributes: AttentionAttributes,
    batch_size: usize,
    /// S.
    query_count: usize,
    /// T.
    key_count: usize,
    /// N / M.
    group_size: usize,
    queries: Sequence<'a>,
    keys: Sequence<'a>,
    values: Sequence<'a>,
    bias: Option<Bias<'a>>,
    cache_layout: Option<CacheLayout>,
    output_shapes: SmallVec<Shape, 3>,
}

impl Attention {
    /// Validates the attributes.
    pub fn new(attributes: AttentionAttributes) -> Result<Self> {
        let AttentionAttributes { head_count, kv_head_count, softcap, .. } = attributes;
        ensure!(
            head_count > 0 && head_count.is_multiple_of(kv_head_count),
            "heads is {head_count}, expected a positive multiple of kv_heads, {kv_head_count}"
        );
        ensure!(
            softcap == 0.0 || softcap.is_normal() && softcap > 0.0,
            "softcap is {softcap}, expected 0 or a positive finite number"
        );
        Ok(Self { attributes })
    }

    /// Validates the inputs' shapes, and the positions.
    pub fn prepare_call<'a>(&self, inputs: AttentionInputs<'a>) -> Result<AttentionCall<'a>> {
        self.validate(inputs, None)
    }

    /// As [`Self::prepare_call`], but the past is in the call's second and third output, and the new
    /// keys and values are appended there. Their contents are in the kernel's own format.
    pub fn prepare_in_place_call<'a>(
        &self,
        inputs: AttentionInputs<'a>,
        cache: CacheShapes,
    ) -> Result<AttentionCall<'a>> {
        ensure!(
            self.attributes.outputs_present && inputs.past_key.or(inputs.past_value).is_none(),
            "an in-place call has its cache as outputs, and no other past"
        );
        count_elements(&[cache.past_length])?;
        let mut call = self.validate(inputs, Some(cache.past_length))?;
        call.cache_layout = Some(CacheLayout::new(cache, &call)?);
        call.output_shapes.truncate(1);
        call.output_shapes.extend([cache.keys, cache.values].map(Shape::from));
        Ok(call)
    }

    fn validate<'a>(
        &self,
        inputs: AttentionInputs<'a>,
        in_place_length: Option<usize>,
    ) -> Result<AttentionCall<'a>> {
        let attributes @ AttentionAttributes { head_count, kv_head_count, .. } = self.attributes;
        let [batch_size, query_count, _] = inputs.query.get_dims("query")?;
        let has_cache = match (inputs.past_key, inputs.past_value) {
            (None, None) => attributes.outputs_present,
            (Some(_), Some(_)) => true,
            _ => bail!("past_key and past_value must both be present or both be absent"),
        };
        let build_sequence = |name, new: Tensor<'a>, past, head_count| {
            let sequence = Sequence::new(name, new, past, head_count)?;
            ensure!(
                new.shape[0] == batch_size || new.shape[0] == 1 && !has_cache,
                "{name} has shape {:?}, expected a batch of {batch_size}",
                new.shape
            );
            Ok(sequence)
        };
        let mut queries = build_sequence("query", inputs.query, None, head_count)?;
        let mut keys = build_sequence("key", inputs.key, inputs.past_key, kv_head_count)?;
        let mut values = build_sequence("value", inputs.value, inputs.past_value, kv_head_count)?;
        if let Some(length) = in_place_length {
            (keys.past_length, values.past_length) = (length, length);
        }
        ensure!(
            keys.head_size == queries.head_size,
            "key has a head size of {}, and query of {}",
            keys.head_size,
            queries.head_size
        );
        let lengths = [&keys, &values].map(|sequence| [sequence.past_length, sequence.new_length]);
        ensure!(
            lengths[0] == lengths[1],
            "key and value differ in [past, new] length: {lengths:?}"
        );
        let key_count = keys.past_length + keys.new_length;
        ensure!(
            !attributes.is_causal || query_count <= key_count,
            "causal requires no more queries than keys, got {query_count} and {key_count}"
        );
        queries.rotary = Rotary::new(&inputs, queries.head_size, attributes.is_interleaved)?;
        keys.rotary = queries.rotary;
        ensure!(
            keys.rotary.is_none() || keys.new_length == query_count,
            "cos and sin require as many new keys as queries, got {} and {query_count}",
            keys.new_length
        );
        let score_dims = [batch_size, head_count, query_count, key_count];
        let bias = Bias::new(&inputs, &attributes, score_dims)?;

        count_elements(&[batch_size, query_count, head_count, values.head_size])?;
        let mut output_shapes: SmallVec<Shape, 3> = SmallVec::from([SmallVec::from([
            batch_size,
            query_count,
            head_count * values.head_size,
        ])]);
        for sequence in [&keys, &values].into_iter().filter(|_| attributes.outputs_present) {
            let shape: Shape =
                SmallVec::from([batch_size, kv_head_count, key_count, sequence.head_size]);
            count_elements(&shape)?;
            output_shapes.push(shape);
        }
        Ok(AttentionCall {
            attributes,
            batch_size,
            query_count,
            key_count,
            group_size: head_count / kv_head_count,
            queries,
            keys,
            values,
            bias,
            cache_layout: None,
            output_shapes,
        })
    }
}

impl AttentionCall<'_> {
    /// The shapes of the buffers that [`Self::run`] takes.
    pub fn get_output_shapes(&self) -> &[Shape] {
        &self.output_shapes
    }

    /// Computes the layer.
    pub fn run(&self, isa: Isa, pool: &dyn ThreadPool, outputs: &mut [&mut [f32]]) -> Result<()> {
        check_outputs(outputs, &self.output_shapes)?;
        if self.key_count == 0 || outputs.iter().all(|output| output.is_empty()) {
            outputs[0].fill(0.0);
            return Ok(());
        }
        let (output, mut present) = match outputs {
            [output, keys, values] => (output, Some([&mut **keys, &mut **values])),
            outputs => (&mut outputs[0], None),
        };
        let is_decode = self.get_row_count() <= MAX_DECODE_ROWS;
        dispatch!(isa, |simd| {
            let mut cache = None;
            if let Some(layout) = self.cache_layout
                && let Some([keys, values]) = present.take()
            {
                if is_decode
                    && self.query_count > 0
                    && self.key_count <= decode::MAX_SHORT_HEAD_LENGTH
                {
                    let outputs = Outputs::new(self, output, None);
                    return decode::run_short_heads(
                        simd,
                        self,
                        pool,
                        outputs,
                        layout,
                        [keys, values],
                    );
                }
                let is_parallel = self.keys.new_length >= MIN_PARALLEL_APPEND_LENGTH;
                let pool = if is_parallel { pool } else { &SingleThread };
                layout.append(simd, self, pool, [keys, values], &|_, _| {})?;
                cache = Some(Cache { layout, buffers: [keys, values] });
            }
            let outputs = Outputs::new(self, output, present);
            match is_decode {
                true => decode::run_call(simd, self, pool, outputs, cache),
                false => prefill::run_call(simd, self, pool, outputs, cache),
            }
        })
    }

    /// For each key head.
    fn get_row_count(&self) -> usize {
        self.query_count * self.group_size
    }

    /// The key head with this index among those of the whole batch.
    fn locate_kv_head(&self, index: usize) -> Head {
        let kv_head_count = self.attributes.kv_head_count;
        Head { batch: index / kv_head_count, index: index % kv_head_count }
    }

    #[inline(always)]
    fn locate_row(&self, kv_head: Head, row_index: usize) -> Row {
        let index = kv_head.index * self.group_size + row_index % self.group_size;
        Row { head: Head { index, ..kv_head }, query_index: row_index / self.group_size }
    }

    /// Applies `zeroes_masked_rows` to the `result` of `row`, which is NaN if the row is masked.
    #[inline(always)]
    fn zero_masked_row(&self, row: Row, result: &mut [f32]) {
        let is_candidate = self.attributes.zeroes_masked_rows && result[0].is_nan();
        if is_candidate && self.bias.is_some_and(|bias| bias.masks_row(row, self.key_count)) {
            result.fill(0.0);
        }
    }

    /// The keys before this index are those that `causal` leaves to `row`.
    #[inline(always)]
    fn get_key_limit(&self, row: Row) -> usize {
        let later_query_count = self.query_count - 1 - row.query_index;
        self.key_count - if self.attributes.is_causal { later_query_count } else { 0 }
    }
}

/// A head of one sequence of the batch.
#[derive(Clone, Copy, Default)]
struct Head {
    batch: usize,
    index: usize,
}

/// One query vector.
#[derive(Clone, Copy, Default)]
struct Row {
    head: Head,
    query_index: usize,
}
