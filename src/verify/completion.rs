//! The inputs that follow from the others: masks, positions, token types and empty caches.

use itertools::Itertools;
use onnxforge_ir::{DType, Tensor};

use super::signature::{Axis, Input, MAX_TOKEN_TYPES, Role, Signature};
use crate::runtime::TensorMap;

/// The sizes that the given arrays have.
struct Sizes {
    batch: usize,
    new: usize,
    past: usize,
    /// The length of an encoder's states.
    encoder: Option<usize>,
}

impl Signature {
    /// Adds the missing inputs that have one meaningful value for the tokens or embeddings in
    /// `feeds`, and returns their names.
    pub(crate) fn complete_feeds(&self, feeds: &mut TensorMap) -> Vec<String> {
        let Some(sizes) = self.find_sizes(feeds) else { return Vec::new() };
        let missing = self.inputs.iter().filter(|input| !feeds.contains_key(&input.name));
        let added = missing
            .filter_map(|input| {
                Some((input.name.clone(), self.build_default(input, &sizes, feeds)?))
            })
            .collect_vec();
        let names = added.iter().map(|(name, _)| name.clone()).collect();
        feeds.extend(added);
        names
    }

    fn find_sizes(&self, feeds: &TensorMap) -> Option<Sizes> {
        let given = self.inputs.iter().filter_map(|input| {
            Some((input, feeds.get(&input.name)?.dims()))
                .filter(|(_, dims)| dims.len() == input.axes.len())
        });
        let find_size = |axis: Axis| {
            given.clone().find_map(|(input, dims)| {
                Some(dims[input.axes.iter().position(|&own| own == axis)?])
            })
        };
        let is_sequence = |input: &Input| match input.role {
            Role::Tokens(size) => size > MAX_TOKEN_TYPES && input.axes.len() == 2,
            _ => matches!(input.axes[..], [_, Axis::New, _]) && input.role != Role::Mask,
        };
        let (_, sequence) = given.clone().find(|(input, _)| is_sequence(input))?;
        let states = given.clone().find(|(input, _)| matches!(input.axes[..], [_, Axis::Free, _]));
        Some(Sizes {
            batch: sequence[0],
            new: sequence[1],
            past: find_size(Axis::Past).unwrap_or(0),
            encoder: states.map(|(_, dims)| dims[1]),
        })
    }

    fn build_default(&self, input: &Input, sizes: &Sizes, feeds: &TensorMap) -> Option<Tensor> {
        let &Sizes { batch, new, past, encoder } = sizes;
        let is_cache = matches!(input.role, Role::Cache { .. });
        let get_size = |axis: &Axis| match *axis {
            Axis::Fixed(size) => Some(size),
            Axis::Batch | Axis::Rows => Some(batch),
            Axis::New => Some(new),
            Axis::Past => Some(past),
            Axis::Total => Some(past + new),
            Axis::Free if is_cache => Some(0),
            Axis::Free => encoder,
        };
        let dims: Vec<usize> = input.axes.iter().map(get_size).collect::<Option<_>>()?;
        let fill = |value: usize| {
            let count = Tensor::size_of(DType::U8, &dims).filter(|&count| count < 1 << 28)?;
            Some(Tensor::from_i64(&dims, &vec![value as i64; count]))
        };
        match input.role {
            Role::Cache { .. } if past == 0 && dims.contains(&0) => {
                Some(Tensor::from_bytes(input.dtype, &dims, Vec::new()))
            }
            Role::Mask if dims.len() == 2 => fill(1),
            Role::Tokens(..=MAX_TOKEN_TYPES) => fill(0),
            Role::Flag if self.has_cache() => fill((past > 0).into()),
            Role::Lengths => fill(new),
            Role::Positions(_) if dims == [new] => {
                Some(Tensor::from_i64(&dims, &(past as i64..(past + new) as i64).collect_vec()))
            }
            Role::Positions(_) if dims == [batch, new] => {
                Some(Tensor::from_i64(&dims, &self.count_positions(sizes, feeds)))
            }
            _ => None,
        }
    }

    /// For each new token, the number of unmasked tokens before it.
    fn count_positions(
        &self,
        &Sizes { batch, new, past, .. }: &Sizes,
        feeds: &TensorMap,
    ) -> Vec<i64> {
        let padding = super::padding::Padding::from_feeds(self, feeds);
        let mask = padding
            .map(|padding| padding.token_mask)
            .filter(|rows| rows.len() == batch && rows.iter().all(|row| row.len() == past + new));
        let count_row = |row: Vec<bool>| {
            let counts = row.into_iter().scan(0, |count, is_real| {
                Some(std::mem::replace(count, *count + i64::from(is_real)))
            });
            counts.skip(past)
        };
        mask.unwrap_or_else(|| vec![vec![true; past + new]; batch])
            .into_iter()
            .flat_map(count_row)
            .collect()
    }
}
