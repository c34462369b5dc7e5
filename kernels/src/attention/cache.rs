//! A key/value cache that calls update in place. It holds each head as prefill packs it, in i16 with a
//! scale for each vector, which halves what a step reads.
#![allow(unsafe_code)]

use super::packing::{GROUP_LENGTH, PackedHead, get_packed_length};
use super::{AttentionCall, Head};
use crate::ThreadPool;
use crate::error::{Result, ensure};
use crate::parallel::SharedOutput;
use crate::scratch::ScratchLayout;
use crate::simd::Simd;

/// The sizes of the buffers of an in-place call.
#[derive(Clone, Copy, Debug)]
pub struct CacheShapes<'a> {
    /// `[B, M, C, H]`, where C is the capacity.
    pub keys: &'a [usize],
    /// `[B, M, C, W]`.
    pub values: &'a [usize],
    /// P: the positions that earlier calls have filled.
    pub past_length: usize,
}

/// Where a head's data lies in its part of a buffer: the packed vectors first, and then the scales.
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheLayout {
    /// For keys and for values.
    head_strides: [usize; 2],
    scale_offsets: [usize; 2],
}

impl CacheLayout {
    pub fn new(shapes: CacheShapes, call: &AttentionCall) -> Result<Self> {
        let (key_size, value_size) = (call.keys.head_size, call.values.head_size);
        let capacity = shapes.keys.get(2).copied().unwrap_or(0);
        for (name, shape, size) in
            [("past_key", shapes.keys, key_size), ("past_value", shapes.values, value_size)]
        {
            let expected = [call.batch_size, call.attributes.kv_head_count, capacity, size];
            ensure!(shape == expected, "{name} has shape {shape:?}, expected {expected:?}");
            crate::tensor::count_elements(shape)?;
        }
        ensure!(
            call.key_count <= capacity,
            "the cache holds {capacity} positions, but the call needs {}",
            call.key_count
        );
        // These bounds leave room for the scales, and keep scores within an i32.
        ensure!(
            capacity >= 2 && (2..=1 << 20).contains(&key_size) && value_size >= 4,
            "an in-place cache needs at least 2 positions, 2 to 2^20 elements in a key and 4 in a \
             value, got {capacity}, {key_size} and {value_size}"
        );
        Ok(Self {
            head_strides: [capacity * key_size, capacity * value_size],
            scale_offsets: [
                capacity * get_packed_length(key_size, true),
                get_packed_length(capacity, true) * value_size,
            ],
        })
    }

    /// Quantizes the call's new keys and values into `buffers`, after the past. The task of each head
    /// then passes it to `read_head`.
    pub fn append<S: Simd>(
        self,
        simd: S,
        call: &AttentionCall,
        pool: &dyn ThreadPool,
        buffers: [&mut [f32]; 2],
        read_head: &(dyn Fn(Head, &PackedHead<&[f32]>) + Sync),
    ) -> Result<()> {
        let buffers = buffers.map(SharedOutput::new);
        let layout =
            ScratchLayout::new([GROUP_LENGTH * call.keys.head_size.max(call.values.head_size)]);
        pool.run_tasks(call.batch_size * call.attributes.kv_head_count, &|index| {
            let [(keys, key_scales), (values, value_scales)] = [0, 1].map(|operand| {
                let stride = self.head_strides[operand];
                // SAFETY: each task has its own head.
                let head = unsafe { buffers[operand].borrow_range(index * stride, stride) };
                head.split_at_mut(self.scale_offsets[operand])
            });
            let mut packed = PackedHead { keys, values, key_scales, value_scales };
            let (head, start) = (call.locate_kv_head(index), call.keys.past_length);
            if start < call.key_count {
                packed.as_shared().prefetch_position(call, start);
            }
            layout.with_buffers(|[buffer], _| {
                simd.vectorize(
                    #[inline(always)]
                    || packed.quantize_from(simd, call, head, start, buffer),
                );
            });
            read_head(head, &packed.as_shared());
        })
    }
}

/// The buffers of an in-place call, once they hold all its keys and values.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    pub layout: CacheLayout,
    pub buffers: [&'a [f32]; 2],
}

impl<'a> Cache<'a> {
    #[inline(always)]
    pub fn get_head(&self, call: &AttentionCall, head: Head) -> PackedHead<&'a [f32]> {
        let index = head.batch * call.attributes.kv_head_count + head.index;
        let [(keys, key_scales), (values, value_scales)] = [0, 1].map(|operand| {
            let stride = self.layout.head_strides[operand];
            self.buffers[operand][index * stride..][..stride]
                .split_at(self.layout.scale_offsets[operand])
        });
        PackedHead { keys, values, key_scales, value_scales }
    }
}
