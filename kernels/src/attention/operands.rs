//! Addresses the vectors of queries, keys, values and outputs, whatever their layout.
#![allow(unsafe_code)]

use std::ops::Range;

use super::rotary::Rotary;
use super::{AttentionCall, Head, Row};
use crate::Tensor;
use crate::error::{Result, bail, ensure};
use crate::parallel::SharedOutput;

/// Cached vectors followed by new ones, for each head.
#[derive(Debug)]
pub(super) struct Sequence<'a> {
    pub head_size: usize,
    pub past_length: usize,
    pub new_length: usize,
    /// Applies to the new vectors.
    pub rotary: Option<Rotary<'a>>,
    head_count: usize,
    past: &'a [f32],
    new: &'a [f32],
    /// Of `new`, for batch, head and position.
    strides: [usize; 3],
}

/// Consecutive vectors of one head.
#[derive(Clone, Copy)]
pub(super) struct StridedRows<'a> {
    pub data: &'a [f32],
    pub stride: usize,
}

impl<'a> StridedRows<'a> {
    #[inline(always)]
    pub fn get_row(self, index: usize, length: usize) -> &'a [f32] {
        &self.data[index * self.stride..][..length]
    }
}

impl<'a> Sequence<'a> {
    pub fn new(
        name: &str,
        new: Tensor<'a>,
        past: Option<Tensor<'a>>,
        head_count: usize,
    ) -> Result<Self> {
        let (new_length, head_size, head_stride, position_stride) = match *new.shape {
            [_, length, width @ (1..)] if width.is_multiple_of(head_count) => {
                (length, width / head_count, width / head_count, width)
            }
            [_, heads, length, size @ (1..)] if heads == head_count => {
                (length, size, length * size, size)
            }
            _ => bail!("{name} has shape {:?}, expected {head_count} non-empty heads", new.shape),
        };
        let batch_size = new.shape[0];
        let batch_stride = if batch_size == 1 { 0 } else { new_length * head_count * head_size };
        let past_length = past.and_then(|past| past.shape.get(2).copied()).unwrap_or(0);
        if let Some(Tensor { shape, .. }) = past {
            ensure!(
                shape == [batch_size, head_count, past_length, head_size],
                "past_{name} has shape {shape:?}, expected [{batch_size}, {head_count}, P, {head_size}]"
            );
        }
        Ok(Self {
            head_size,
            past_length,
            new_length,
            rotary: None,
            head_count,
            past: past.map_or(&[], |past| past.data),
            new: new.data,
            strides: [batch_stride, head_stride, position_stride],
        })
    }

    /// The stored vectors from `position` on, without rotation, up to the end of the past or new part.
    #[inline(always)]
    fn get_stored_rows(&self, head: Head, position: usize) -> StridedRows<'a> {
        let [batch_stride, head_stride, stride] = self.strides;
        match position.checked_sub(self.past_length) {
            Some(index) => {
                let start = head.batch * batch_stride + head.index * head_stride + index * stride;
                StridedRows { data: &self.new[start..], stride }
            }
            None => {
                let row = (head.batch * self.head_count + head.index) * self.past_length + position;
                StridedRows { data: &self.past[row * self.head_size..], stride: self.head_size }
            }
        }
    }

    /// Copies the vectors at `positions` into the start of `target`, without gaps.
    #[inline(always)]
    pub fn copy_rows(&self, head: Head, positions: Range<usize>, target: &mut [f32]) {
        let first_new = self.past_length.clamp(positions.start, positions.end);
        let (past, new) = target.split_at_mut((first_new - positions.start) * self.head_size);
        if !past.is_empty() {
            past.copy_from_slice(&self.get_stored_rows(head, positions.start).data[..past.len()]);
        }
        for (position, target) in (first_new..positions.end).zip(new.chunks_mut(self.head_size)) {
            let stored = &self.get_stored_rows(head, position).data[..self.head_size];
            match &self.rotary {
                Some(rotary) => {
                    rotary.rotate_row(head.batch, position - self.past_length, stored, target);
                }
                None => target.copy_from_slice(stored),
            }
        }
    }

    /// The vectors at the non-empty range `positions`: in place if possible, or else in `buffer`.
    #[inline(always)]
    pub fn read_rows<'b>(
        &'b self,
        head: Head,
        positions: Range<usize>,
        buffer: &'b mut [f32],
    ) -> StridedRows<'b> {
        let is_all_new = positions.start >= self.past_length;
        if positions.end <= self.past_length || is_all_new && self.rotary.is_none() {
            return self.get_stored_rows(head, positions.start);
        }
        self.copy_rows(head, positions, buffer);
        StridedRows { data: buffer, stride: self.head_size }
    }
}

/// The output tensors of a call.
pub(super) struct Outputs<'a> {
    call: &'a AttentionCall<'a>,
    output: SharedOutput<'a>,
    /// Keys, then values.
    present: Option<[SharedOutput<'a>; 2]>,
}

impl<'a> Outputs<'a> {
    pub fn new(
        call: &'a AttentionCall<'a>,
        output: &'a mut [f32],
        present: Option<[&'a mut [f32]; 2]>,
    ) -> Self {
        let present = present.map(|buffers| buffers.map(SharedOutput::new));
        Self { call, output: SharedOutput::new(output), present }
    }

    /// # Safety
    ///
    /// No other borrow of this row may be live.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn borrow_row(&self, row: Row) -> &mut [f32] {
        let (call, size) = (self.call, self.call.values.head_size);
        let token = row.head.batch * call.query_count + row.query_index;
        let start = (token * call.attributes.head_count + row.head.index) * size;
        // SAFETY: different rows do not overlap, and the caller owns this one.
        unsafe { self.output.borrow_range(start, size) }
    }

    /// `positions` of the present keys and values, if they are outputs.
    ///
    /// # Safety
    ///
    /// No other borrow of any of these positions of this head may be live.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn borrow_present(
        &self,
        head: Head,
        positions: Range<usize>,
    ) -> Option<[&mut [f32]; 2]> {
        let (call, [keys, values]) = (self.call, self.present.as_ref()?);
        let row =
            (head.batch * call.keys.head_count + head.index) * call.key_count + positions.start;
        Some([(keys, call.keys.head_size), (values, call.values.head_size)].map(
            |(output, size)| {
                // SAFETY: heads do not overlap, and the caller owns these positions.
                unsafe { output.borrow_range(row * size, positions.len() * size) }
            },
        ))
    }
}
