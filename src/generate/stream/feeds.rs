//! Validates a prompt, and builds the inputs of the encoder and of each step.

use std::iter::repeat_n;
use std::ops::Range;

use itertools::Itertools;
use onnxforge_ir::{DType, Error, Result, Tensor};

use super::{Prompt, TokenStream};
use crate::generate::GenerationConfig;
use crate::generate::graphs::Graph;
use crate::runtime::TensorMap;
use crate::verify::signature::{Axis, Input, Role};

pub(super) fn create_matrix(row_count: usize, elements: impl IntoIterator<Item = i64>) -> Tensor {
    let elements = elements.into_iter().collect_vec();
    Tensor::from_i64(&[row_count, elements.len() / row_count], &elements)
}

/// The `range` of the second axis of `tensor`, which is not empty.
pub(super) fn slice_positions(tensor: &Tensor, range: Range<usize>) -> Tensor {
    let (mut dims, bytes) = (tensor.dims().to_vec(), tensor.bytes());
    let stride = bytes.len() / (dims[0] * dims[1]);
    let rows =
        bytes.chunks(dims[1] * stride).map(|row| &row[range.start * stride..range.end * stride]);
    let bytes = rows.collect_vec().concat();
    dims[1] = range.len();
    Tensor::from_bytes(tensor.dtype(), &dims, bytes)
}

fn check_token_ids(rows: &[Vec<u32>], graph: &Graph) -> Result<()> {
    if rows.is_empty() || rows.iter().any(Vec::is_empty) {
        return Err(Error::Usage("the prompt is empty".into()));
    }
    let no_input =
        || Error::Usage("the model takes no token ids; pass embeddings or encoder inputs".into());
    let (_, size) = graph.find_token_input().ok_or_else(no_input)?;
    match rows.iter().flatten().find(|&&token| token as usize >= size) {
        Some(token) => {
            Err(Error::Usage(format!("token id {token} is outside the vocabulary of {size}")))
        }
        None => Ok(()),
    }
}

pub(super) fn check_length(length: usize, context_length: usize) -> Result<()> {
    match length <= context_length {
        true => Ok(()),
        false => Err(Error::Usage(format!(
            "the prompt has {length} tokens, but the model's context holds {context_length}"
        ))),
    }
}

/// The inputs of a text encoder, padded on the right.
pub(super) fn build_encoder_inputs(
    encoder: &Graph,
    rows: &[Vec<u32>],
    config: &GenerationConfig,
) -> Result<TensorMap> {
    check_token_ids(rows, encoder)?;
    let length = rows.iter().map(Vec::len).max().unwrap_or(0);
    check_length(length, config.get_size("max_position_embeddings").unwrap_or(usize::MAX))?;
    let build = |get_element: fn(&u32) -> i64| {
        create_matrix(
            rows.len(),
            rows.iter().flat_map(|row| row.iter().map(get_element).pad_using(length, |_| 0)),
        )
    };
    let feed = |input: &Input| match input.role {
        Role::Tokens(_) => Some((input.name.clone(), build(|&token| token.into()))),
        Role::Mask => Some((input.name.clone(), build(|_| 1))),
        _ => None,
    };
    Ok(encoder.inputs.iter().filter_map(feed).collect())
}

impl TokenStream {
    /// The decoder's prompt as embeddings, or as token ids that are padded on the left.
    pub(super) fn build_sequence(&mut self, prompt: &Prompt) -> Result<Tensor> {
        let (decoder, rows) = (&self.graphs.decoder, &prompt.token_ids);
        if let Some(embeddings) = &prompt.embeddings {
            if decoder.find_token_input().is_some() || !rows.is_empty() {
                return Err(Error::Usage(
                    "embeddings replace token ids, and need a decoder that takes them".into(),
                ));
            }
            if embeddings.rank() != 3 || embeddings.is_empty() || !embeddings.dtype().is_float() {
                return Err(Error::Usage(format!(
                    "embeddings must be floats of shape [batch, length, width], not {embeddings:?}"
                )));
            }
            self.padding_lengths = vec![0; embeddings.dims()[0]];
            return Ok(embeddings.clone());
        }
        check_token_ids(rows, self.graphs.embedder.as_ref().unwrap_or(decoder))?;
        let length = rows.iter().map(Vec::len).max().unwrap_or(0);
        self.padding_lengths = rows.iter().map(|row| length - row.len()).collect();
        let has_mask = decoder
            .inputs
            .iter()
            .any(|input| input.role == Role::Mask && !self.is_encoder_mask(input));
        let supports_padding =
            has_mask && decoder.has_input(|role| matches!(role, Role::Positions(_)));
        if !supports_padding && self.padding_lengths.iter().any(|&length| length > 0) {
            return Err(Error::Usage("prompts of different lengths need a decoder with an attention mask and position ids".into()));
        }
        let padded = rows.iter().map(|row| {
            repeat_n(0, length - row.len()).chain(row.iter().map(|&token| token.into()))
        });
        Ok(create_matrix(rows.len(), padded.flatten()))
    }

    fn is_encoder_mask(&self, input: &Input) -> bool {
        self.encoder_mask.is_some()
            && input.role == Role::Mask
            && input.axes.last() == Some(&Axis::Free)
    }

    /// The inputs of a step after `past_length` positions, but for those that stay in the runtime.
    pub(super) fn build_feeds(
        &self,
        graph: &Graph,
        sequence: &Tensor,
        past_length: usize,
    ) -> Result<TensorMap> {
        let is_bound = |input: &Input| match graph.shares_buffers {
            true => matches!(input.role, Role::Cache { .. }),
            false => self.state.contains_key(&input.name),
        };
        (graph.inputs.iter().filter(|input| !is_bound(input)))
            .map(|input| Ok((input.name.clone(), self.build_input(input, sequence, past_length)?)))
            .collect()
    }

    fn build_input(&self, input: &Input, sequence: &Tensor, past_length: usize) -> Result<Tensor> {
        let (batch_size, total_length) = (sequence.dims()[0], past_length + sequence.dims()[1]);
        let build_rows = |range: Range<usize>, get_element: fn(usize, usize) -> usize| {
            let elements = self.padding_lengths.iter().cartesian_product(range);
            create_matrix(
                batch_size,
                elements.map(|(&padding, index)| get_element(index, padding) as i64),
            )
        };
        let get_size = |axis: &Axis| match *axis {
            Axis::Fixed(size) => size,
            Axis::Batch | Axis::Rows => batch_size,
            _ => 0,
        };
        let tensor = match (&input.role, input.axes.len()) {
            (Role::Tokens(_), 2) => Some(sequence.clone()),
            (Role::Embeddings | Role::Other, 3) if sequence.rank() == 3 => Some(sequence.clone()),
            (Role::Mask, 2) if self.is_encoder_mask(input) => self.encoder_mask.clone(),
            (Role::Mask, 2) => {
                Some(build_rows(0..total_length, |index, padding| (index >= padding).into()))
            }
            (Role::Positions(_), 2) => {
                Some(build_rows(past_length..total_length, usize::saturating_sub))
            }
            (Role::Positions(_), 1) => {
                let positions = (past_length as i64..total_length as i64).collect_vec();
                Some(Tensor::from_i64(&[positions.len()], &positions))
            }
            (Role::Flag, rank) => Some(Tensor::from_bytes(
                DType::Bool,
                &vec![1; rank],
                vec![(past_length > 0).into()],
            )),
            (Role::Cache { .. }, _) => {
                let dims = input.axes.iter().map(get_size).collect_vec();
                dims.contains(&0)
                    .then(|| Tensor::size_of(input.dtype, &dims))
                    .flatten()
                    .map(|_| Tensor::from_bytes(input.dtype, &dims, Vec::new()))
            }
            _ => None,
        };
        tensor.ok_or_else(|| Error::unsupported_model(format!("the decoder's input {:?} is not token ids, a mask, positions, a cache or the states of encoder_model.onnx", input.name)))
    }
}
