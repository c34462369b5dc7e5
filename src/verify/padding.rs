//! Which elements of an output belong to padded tokens.

use super::signature::{Axis, Role, Signature};
use crate::runtime::TensorMap;

#[derive(Clone)]
pub(crate) struct Padding {
    /// For each row of the batch, whether each token so far is real.
    pub(super) token_mask: Vec<Vec<bool>>,
    /// How many of the last tokens belong to this step.
    pub(super) new_token_count: usize,
}

impl Padding {
    /// Reads the attention mask in `feeds`, if one covers the tokens of the step.
    pub(super) fn from_feeds(signature: &Signature, feeds: &TensorMap) -> Option<Self> {
        let inputs = || signature.inputs.iter().filter_map(|i| Some((i, feeds.get(&i.name)?)));
        let find_size = |axis: Axis| {
            inputs().filter(|(input, _)| input.role != Role::Mask).find_map(|(input, tensor)| {
                tensor.dims().get(input.axes.iter().position(|&other| other == axis)?).copied()
            })
        };
        let (past_length, token_count) = (find_size(Axis::Past).unwrap_or(0), find_size(Axis::New));
        inputs().filter(|(input, _)| input.role == Role::Mask).find_map(|(input, mask)| {
            let &[_, length] = mask.dims() else { return None };
            let new_token_count = length.checked_sub(past_length).filter(|&count| count > 0)?;
            // Such a mask is an encoder's, and a decoder's outputs are not aligned with it.
            let covers_other_tokens = token_count.is_some_and(|count| {
                count != new_token_count || input.axes.last() == Some(&Axis::Free)
            });
            let values = mask.floats().filter(|_| !covers_other_tokens)?;
            let is_additive = values.iter().any(|&value| value < 0.0);
            let read_row = |row: &[f64]| row.iter().map(|&x| (x == 0.0) == is_additive).collect();
            Some(Self {
                token_mask: values.chunks(length).map(read_row).collect(),
                new_token_count,
            })
        })
    }

    /// The axis of `dims` that counts tokens: as in `[batch, heads, tokens, width]`, or else as in
    /// `[batch, tokens, ..]`. `fixed_axes` have sizes that do not depend on the inputs.
    pub(super) fn find_token_axis(&self, dims: &[usize], fixed_axes: &[usize]) -> Option<usize> {
        let total = self.token_mask.first()?.len();
        let is_token_axis = |axis: &usize| {
            (1..dims.len()).contains(axis)
                && !fixed_axes.contains(axis)
                && [self.new_token_count, total].contains(&dims[*axis])
        };
        let is_batched = dims.first() == Some(&self.token_mask.len());
        [dims.len().saturating_sub(2), 1].into_iter().find(is_token_axis).filter(|_| is_batched)
    }

    /// For each slice after `token_axis`, in row-major order, whether its token is real.
    pub(super) fn iter_flags(
        &self,
        dims: &[usize],
        token_axis: usize,
    ) -> impl Iterator<Item = bool> {
        let (repeat_count, length) = (dims[1..token_axis].iter().product(), dims[token_axis]);
        let tails = self.token_mask.iter().map(move |row| &row[row.len() - length..]);
        tails.flat_map(move |tail| std::iter::repeat_n(tail, repeat_count)).flatten().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_axis_is_dynamic_and_matches_mask_length() {
        let padding = Padding { token_mask: vec![vec![false, true, true]; 2], new_token_count: 2 };
        assert_eq!(padding.find_token_axis(&[2, 2, 16], &[2]), Some(1));
        assert_eq!(padding.find_token_axis(&[2, 4, 3, 8], &[1, 3]), Some(2));
        assert_eq!(padding.find_token_axis(&[2, 3], &[]), Some(1));
        assert_eq!(padding.find_token_axis(&[2, 3], &[1]), None);
        assert_eq!(padding.find_token_axis(&[5, 3, 16], &[]), None);
    }
}
