//! A model's inputs for a sequence of token ids.

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result, ScopeId, Tensor};

use super::tokens::get_model_directory;
use crate::runtime::{GraphOptimizations, Implementation, Session, TensorMap};
use crate::verify::signature::{Axis, Input, MAX_TOKEN_TYPES, Role, Signature};

/// The number of tokens in a window, unless the user or the model limits it.
pub(crate) const DEFAULT_WINDOW: usize = 128;

pub(crate) struct TextInputs {
    pub signature: Signature,
    /// The input for token ids, if the model does not take embeddings.
    tokens: Option<Input>,
    /// The graph of the same export that computes an input from the tokens.
    source: Option<Box<SourceGraph>>,
}

/// A text encoder, or an embedding table.
struct SourceGraph {
    inputs: TextInputs,
    session: Session,
    output: String,
    /// The input that takes `output`.
    destination: String,
}

impl TextInputs {
    /// Fails unless all inputs of `model` follow from token ids.
    pub fn new(model: &Model) -> Result<Self> {
        let mut inputs = Self::without_source(model)?;
        let is_states = |input: &&Input| {
            matches!(input.role, Role::Other | Role::Embeddings)
                && input.dtype.is_float()
                && input.axes.len() == 3
        };
        let file = if inputs.tokens.is_some() { "encoder_model.onnx" } else { "embed_tokens.onnx" };
        if let Some(destination) = inputs.signature.inputs.iter().find(is_states)
            && let Some(path) = get_model_directory(model).map(|directory| directory.join(file))
            && path.is_file()
        {
            let source = Model::load(&path)?;
            let source_inputs = Self::without_source(&source)?;
            let outputs = &source.graph.scope(ScopeId::MAIN).outputs;
            if let Some(output) = outputs.first().filter(|_| source_inputs.tokens.is_some()) {
                inputs.source = Some(Box::new(SourceGraph {
                    session: Session::new(
                        &source,
                        GraphOptimizations::Enabled,
                        Implementation::Kernels,
                    )?,
                    inputs: source_inputs,
                    output: output.declared.name().to_owned(),
                    destination: destination.name.clone(),
                }));
            }
        }
        if inputs.tokens.is_none() && inputs.source.is_none() {
            return Err(Error::Usage(
                "the model takes no token ids, and so no text; pass .npz data".into(),
            ));
        }
        inputs.build_feeds(&[0])?;
        Ok(inputs)
    }

    fn without_source(model: &Model) -> Result<Self> {
        let signature = Signature::infer(model)?;
        let get_vocabulary_size = |input: &Input| match input.role {
            Role::Tokens(size) if size > MAX_TOKEN_TYPES && input.axes.len() == 2 => Some(size),
            _ => None,
        };
        let sized =
            signature.inputs.iter().filter_map(|input| Some((get_vocabulary_size(input)?, input)));
        let tokens = sized.max_by_key(|(size, _)| *size).map(|(_, input)| input.clone());
        Ok(Self { signature, tokens, source: None })
    }

    /// The row count of the embedding table.
    pub fn get_vocabulary_size(&self) -> usize {
        match (self.tokens.as_ref().map(|input| &input.role), &self.source) {
            (Some(&Role::Tokens(size)), _) => size,
            (_, source) => source.as_ref().map_or(0, |source| source.inputs.get_vocabulary_size()),
        }
    }

    /// Whether an output of this `width` has an entry for each token. A table or a head may be padded.
    pub fn is_vocabulary_size(&self, width: usize) -> bool {
        10 * width >= 9 * self.get_vocabulary_size()
    }

    /// Whether the tokens go to an encoder too.
    pub fn has_encoder(&self) -> bool {
        self.tokens.is_some() && self.source.is_some()
    }

    /// The most tokens that the model's shapes and position table allow.
    pub fn get_max_length(&self) -> usize {
        let get_limit = |input: &Input| match input.role {
            Role::Positions(limit) => Some(limit),
            _ => None,
        };
        let limits = self.signature.inputs.iter().filter_map(get_limit);
        limits.chain(self.get_fixed_size(1)).min().unwrap_or(usize::MAX)
    }

    fn get_fixed_size(&self, axis: usize) -> Option<usize> {
        match self.tokens.as_ref()?.axes[axis] {
            Axis::Fixed(size) => Some(size),
            _ => None,
        }
    }

    /// A batch of one sequence. A model with fixed sizes gets copies of it, padded on the right.
    pub fn build_feeds(&mut self, tokens: &[u32]) -> Result<TensorMap> {
        self.build_decoder_feeds(tokens, tokens)
    }

    /// The same, with other tokens for the encoder.
    pub fn build_decoder_feeds(
        &mut self,
        tokens: &[u32],
        encoder_tokens: &[u32],
    ) -> Result<TensorMap> {
        let size = self.get_vocabulary_size();
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= size) {
            return Err(Error::Usage(format!(
                "the tokenizer gives token id {token}, but the model's vocabulary has {size} tokens"
            )));
        }
        let mut feeds = TensorMap::new();
        if let Some(SourceGraph { inputs, session, output, destination }) =
            self.source.as_deref_mut()
        {
            let outputs = session.run(&inputs.build_feeds(encoder_tokens)?)?;
            let states = outputs.get(output).and_then(|value| value.as_tensor());
            feeds.extend(states.map(|states| (destination.clone(), states.clone())));
        }
        if let Some(input) = &self.tokens {
            let dims = [
                self.get_fixed_size(0).unwrap_or(1),
                self.get_fixed_size(1).unwrap_or(tokens.len()),
            ];
            let build = |get_element: fn(&u32) -> i64| {
                let row = tokens.iter().map(get_element).pad_using(dims[1], |_| 0).take(dims[1]);
                Tensor::from_i64(&dims, &row.collect_vec().repeat(dims[0]))
            };
            feeds.insert(input.name.clone(), build(|&token| token.into()));
            let masks = self
                .signature
                .inputs
                .iter()
                .filter(|mask| mask.role == Role::Mask && mask.axes == input.axes);
            feeds.extend(masks.map(|mask| (mask.name.clone(), build(|_| 1))));
        }
        self.signature.complete_feeds(&mut feeds);
        match self.signature.inputs.iter().find(|input| !feeds.contains_key(&input.name)) {
            Some(input) => Err(Error::Usage(format!(
                "the model's input {:?} does not follow from text; pass .npz data",
                input.name
            ))),
            None => Ok(feeds),
        }
    }
}
