//! Rotary position embedding.

use super::AttentionInputs;
use crate::error::{Result, bail, ensure};

#[derive(Clone, Copy, Debug)]
pub(super) struct Rotary<'a> {
    cos: &'a [f32],
    sin: &'a [f32],
    /// The table row of each token. Without them, the tables have a row for each token.
    positions: Option<&'a [i64]>,
    /// In tokens; 0 if all sequences share their positions.
    batch_stride: usize,
    pair_count: usize,
    is_interleaved: bool,
}

impl<'a> Rotary<'a> {
    pub fn new(
        inputs: &AttentionInputs<'a>,
        head_size: usize,
        is_interleaved: bool,
    ) -> Result<Option<Self>> {
        let (cos, sin) = match (inputs.cos, inputs.sin, inputs.position_ids) {
            (Some(cos), Some(sin), _) => (cos, sin),
            (None, None, None) => return Ok(None),
            _ => bail!("cos and sin must both be present, and position_ids requires them"),
        };
        sin.check_shape("sin", cos.shape)?;
        let (name, [batch, length], pair_count) = match inputs.position_ids {
            Some(positions) => {
                let [row_count, pair_count] = cos.get_dims("cos")?;
                let is_valid =
                    |position| usize::try_from(position).is_ok_and(|row| row < row_count);
                if let Some(position) = positions.data.iter().find(|&&position| !is_valid(position))
                {
                    bail!("position_ids contains {position}, but cos has {row_count} rows");
                }
                ("position_ids", positions.get_dims("position_ids")?, pair_count)
            }
            None => {
                let [batch, length, pair_count] = cos.get_dims("cos")?;
                ("cos", [batch, length], pair_count)
            }
        };
        let [batch_size, query_count, _] = inputs.query.get_dims("query")?;
        ensure!(
            (batch == 1 || batch == batch_size) && length == query_count,
            "{name} covers [{batch}, {length}] tokens, expected [{batch_size} or 1, {query_count}]"
        );
        ensure!(
            pair_count <= head_size / 2,
            "cos has {pair_count} columns, expected at most half the head size, {head_size}"
        );
        Ok(Some(Self {
            cos: cos.data,
            sin: sin.data,
            positions: inputs.position_ids.map(|positions| positions.data),
            batch_stride: if batch == 1 { 0 } else { length },
            pair_count,
            is_interleaved,
        }))
    }

    /// Rotates one head of the new token `index`. `source` and `target` have the head size.
    #[inline(always)]
    pub fn rotate_row(&self, batch: usize, index: usize, source: &[f32], target: &mut [f32]) {
        let (count, token) = (self.pair_count, batch * self.batch_stride + index);
        let start = count * self.positions.map_or(token, |positions| positions[token] as usize);
        let (cos, sin) = (&self.cos[start..][..count], &self.sin[start..][..count]);
        let (source, source_rest) = source.split_at(2 * count);
        let (target, target_rest) = target.split_at_mut(2 * count);
        let rotate_pair = |i: usize, x: f32, y: f32| {
            [(-y).mul_add(sin[i], x * cos[i]), y.mul_add(cos[i], x * sin[i])]
        };
        if self.is_interleaved {
            let (source, target) = (source.as_chunks::<2>().0, target.as_chunks_mut::<2>().0);
            for i in 0..count {
                target[i] = rotate_pair(i, source[i][0], source[i][1]);
            }
        } else {
            let (first, second) = target.split_at_mut(count);
            let (xs, ys, second) =
                (&source[..count], &source[count..][..count], &mut second[..count]);
            for i in 0..count {
                [first[i], second[i]] = rotate_pair(i, xs[i], ys[i]);
            }
        }
        if !source_rest.is_empty() {
            target_rest.copy_from_slice(source_rest);
        }
    }
}
