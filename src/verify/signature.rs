//! A model's inputs with their roles, and the meaning of each axis.

use itertools::Itertools;
use onnxforge_ir::graph::Source;
use onnxforge_ir::{DType, Error, Matrix, Model, Result, ScopeId, Tensor, ValueRef};
use onnxforge_passes::{DecoderInterface, share_cache_buffers};

use super::roles::InputUsage;
use crate::inspect::{Cache, find_caches};
use crate::runtime::restore_caches;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    /// Indices into a table with this many rows.
    Tokens(usize),
    /// Below this limit.
    Positions(usize),
    Mask,
    /// Entries of [`Signature::vocabulary`].
    Embeddings,
    /// One length for each row of the batch.
    Lengths,
    /// Chooses a branch; in a merged decoder, the one that reads the cache.
    Flag,
    Cache {
        output: String,
        grows: bool,
    },
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Axis {
    Fixed(usize),
    Batch,
    /// A multiple of the batch, such as a row for each codebook.
    Rows,
    /// The tokens of this step.
    New,
    Past,
    /// The length of a mask: all tokens so far, or else [`Axis::Free`].
    Total,
    /// An encoder's length, or a side of an image.
    Free,
}

#[derive(Clone, Debug)]
pub(crate) struct Input {
    pub name: String,
    pub dtype: DType,
    pub role: Role,
    pub axes: Vec<Axis>,
    /// What the file calls each axis.
    pub axis_names: Vec<String>,
    compared_values: Vec<i64>,
}

#[derive(Clone)]
pub(crate) struct Signature {
    /// For a decoder that takes embeddings: its output head with one token per row, the graph's best
    /// approximation of real embeddings. On noise, such a model amplifies any rounding.
    pub(super) vocabulary: Option<Matrix>,
    pub inputs: Vec<Input>,
    /// Small sizes that the graph has as constants, any of which a trace may have frozen.
    pub(super) constant_sizes: Vec<usize>,
    /// Token ids that the graph tests for, such as an end-of-sequence token.
    pub(super) compared_tokens: Vec<usize>,
    /// The first required input for which no values can be generated.
    unsupported_input: Option<String>,
}

/// An embedding table with at most this many rows holds token types, not tokens or positions.
pub(crate) const MAX_TOKEN_TYPES: usize = 16;

impl Signature {
    /// Applies [`share_cache_buffers`] to `model`, a decoder with this signature.
    pub fn share_cache_buffers(&self, model: &mut Model) -> bool {
        let inputs = &self.inputs;
        let find_input = |is_match: fn(&Input) -> bool| {
            inputs.iter().find(|input| is_match(input)).map(|input| input.name.as_str())
        };
        let tokens = find_input(|input| {
            !matches!(input.role, Role::Positions(_) | Role::Mask)
                && input.axes.get(1) == Some(&Axis::New)
        });
        let mask =
            find_input(|input| input.role == Role::Mask && input.axes.get(1) == Some(&Axis::Total));
        let caches = inputs.iter().filter_map(|input| match &input.role {
            Role::Cache { output, .. } => Some([input.name.as_str(), output]),
            _ => None,
        });
        let is_decoder_only = inputs.iter().all(|input| !input.axes.contains(&Axis::Free));
        tokens.zip(mask).filter(|_| is_decoder_only).is_some_and(|(tokens, mask)| {
            share_cache_buffers(model, &DecoderInterface { tokens, mask, caches: caches.collect() })
        })
    }

    pub fn infer(model: &Model) -> Result<Self> {
        let mut model = restore_caches(model).into_owned();
        model.inline_functions()?;
        model.graph.infer_from_scratch();
        let graph = &model.graph;
        let is_required =
            |value: &ValueRef| matches!(value.source, Source::Input { default: None });
        let values: Vec<ValueRef> = graph
            .scope(ScopeId::MAIN)
            .inputs
            .iter()
            .map(|&id| graph.value_ref(id))
            .filter(is_required)
            .collect();
        let caches = find_caches(graph);
        let (mut inputs, unsupported): (Vec<Input>, Vec<String>) = values
            .iter()
            .map(|&value| Input::infer(value, &caches).ok_or_else(|| value.to_string()))
            .partition_result();
        for index in 0..inputs.len() {
            if let Role::Tokens(rows) = inputs[index].role
                && rows > MAX_TOKEN_TYPES
                && inputs.iter().any(|other| other.has_position_input(&inputs[index], rows))
            {
                inputs[index].role = Role::Positions(rows);
            }
        }
        assign_axes(&mut inputs);
        let vocabulary = inputs.iter_mut().find_map(|input| {
            let (Role::Other, [_, Axis::New, Axis::Fixed(width)]) = (&input.role, &input.axes[..])
            else {
                return None;
            };
            let entries = |(_, tensor): (_, &Tensor)| match *tensor.dims() {
                [rows, columns] if columns == *width && rows > 8 * columns => tensor.matrix(),
                [rows, columns] if rows == *width && columns > 8 * rows => {
                    tensor.matrix()?.transposed()
                }
                _ => None,
            };
            graph.constants().find_map(entries).inspect(|_| input.role = Role::Embeddings)
        });
        let targets = graph
            .nodes()
            .filter(|node| matches!(node.op(), "Reshape" | "Expand"))
            .filter_map(|node| node.input(1)?.contents());
        let shapes = graph.values().filter_map(|value| Some(value.constant()?.shape()));
        let sizes =
            targets.chain(shapes).flatten().filter_map(|size| usize::try_from(size.fixed()?).ok());
        let constants: std::collections::BTreeSet<usize> =
            sizes.filter(|size| (1..=4096).contains(size)).collect();
        let compared = inputs
            .iter()
            .filter(|input| input.is_tokens())
            .flat_map(|input| &input.compared_values);
        let compared_tokens =
            compared.flat_map(|&id| usize::try_from(id)).unique().take(4).collect();
        Ok(Self {
            vocabulary,
            inputs,
            constant_sizes: constants.into_iter().collect(),
            compared_tokens,
            unsupported_input: unsupported.into_iter().next(),
        })
    }

    /// Fails unless values can be generated for every required input.
    pub(crate) fn check_generable(&self) -> Result<()> {
        self.unsupported_input.as_ref().map_or(Ok(()), |name| {
            Err(Error::Usage(format!(
                "input {name} is not a numeric tensor of known rank; pass data with --inputs"
            )))
        })
    }

    /// The first and last token that a text encoder was most likely trained with. Without them, its
    /// attention has no sink, and amplifies rounding as it does on no real input.
    pub(super) fn guess_special_tokens(&self) -> [Option<usize>; 2] {
        const MIN_VOCABULARY_SIZE: usize = 20_000;
        /// `[CLS]` and `[SEP]`.
        const WORDPIECE: [usize; 2] = [101, 102];
        /// `<s>` and `</s>`. Graphs with this vocabulary layout test for its padding or end token.
        const FAIRSEQ: [usize; 2] = [0, 2];
        let is_text = |input: &Input| matches!(input.role, Role::Tokens(MIN_VOCABULARY_SIZE..));
        if self.has_cache() || !self.inputs.iter().any(is_text) {
            return [None; 2];
        }
        let is_fairseq = self.compared_tokens.iter().any(|id| (1..=2).contains(id));
        (if is_fairseq { FAIRSEQ } else { WORDPIECE }).map(Some)
    }

    pub(super) fn has_axis(&self, axis: Axis) -> bool {
        self.inputs.iter().any(|input| input.axes.contains(&axis))
    }

    pub(crate) fn has_cache(&self) -> bool {
        self.has_axis(Axis::Past)
    }

    pub(crate) fn has_tokens(&self) -> bool {
        self.inputs.iter().any(Input::is_tokens)
    }

    /// Such as `dimension "sequence" of input "input_ids"`.
    pub(super) fn describe_axis(&self, axis: Axis) -> String {
        let axes = self.inputs.iter().flat_map(|input| {
            input.axes.iter().enumerate().map(move |(index, other)| (input, index, *other))
        });
        let describe = |(input, index, _): (&Input, usize, Axis)| match &input.axis_names[index][..]
        {
            "" => format!("axis {index} of input {:?}", input.name),
            name => format!("dimension {name:?} of input {:?}", input.name),
        };
        { axes }.find(|entry| entry.2 == axis).map(describe).unwrap_or_default()
    }
}

impl Input {
    fn infer(value: ValueRef, caches: &[Cache]) -> Option<Self> {
        let (name, dtype) = (value.name.as_deref().unwrap_or_default().to_owned(), value.dtype());
        let shape =
            value.shape().filter(|_| dtype.is_float() || dtype.integer_range().is_some())?;
        let declared = value.declared.as_ref().and_then(|info| info.dims()).unwrap_or_default();
        let axis_names = (0..shape.len())
            .map(|axis| declared.get(axis).map_or("", |dim| dim.dim_param()).to_owned())
            .collect();
        let mut axes: Vec<Axis> = shape
            .iter()
            .map(|size| size.fixed().map_or(Axis::Free, |size| Axis::Fixed(size as usize)))
            .collect();
        if let ([_, _, _, width @ Axis::Free], Some(size)) = (&mut axes[..], find_head_size(value))
        {
            *width = Axis::Fixed(size);
        }
        let mut usage = InputUsage::trace(value);
        let compared_values = std::mem::take(&mut usage.compared_values);
        let role = match caches.iter().find(|cache| cache.input == name) {
            Some(cache) => Role::Cache { output: cache.output.clone(), grows: cache.grows },
            None => match (usage, dtype.is_integer()) {
                (usage, _) if usage.selects_branch && dtype == DType::Bool => Role::Flag,
                (usage, true) if usage.is_angle => {
                    Role::Positions(usage.table_rows.unwrap_or(usize::MAX))
                }
                (InputUsage { table_rows: Some(rows), .. }, true) => Role::Tokens(rows),
                (usage, _) if usage.is_mask(dtype, shape.len()) => Role::Mask,
                (usage, true) if usage.masks_scores && shape.len() == 1 => {
                    Role::Positions(usize::MAX)
                }
                _ => Role::Other,
            },
        };
        Some(Self { name, dtype, role, axes, axis_names, compared_values })
    }

    /// Whether these are tokens or embeddings that `indices`, into a smaller table, give positions to.
    fn has_position_input(&self, indices: &Input, rows: usize) -> bool {
        let is_aligned =
            indices.axes.len() == 1 || self.axis_names.starts_with(&indices.axis_names);
        match self.role {
            Role::Tokens(other) => other > rows && is_aligned,
            Role::Other => {
                self.dtype.is_float()
                    && self.axes.len() == 3
                    && indices.axes.len() == 2
                    && is_aligned
            }
            _ => false,
        }
    }

    pub(super) fn is_integer_parameter(&self) -> bool {
        self.dtype.is_integer() && self.axes.iter().all(|axis| *axis == Axis::Fixed(1))
    }

    fn is_tokens(&self) -> bool {
        matches!(self.role, Role::Tokens(_))
    }

    fn iter_free_axes(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        self.axes.clone().into_iter().positions(|axis| axis == Axis::Free)
    }
}

/// The head size of a `GroupQueryAttention` whose past is `cache`. genai declares it as dynamic.
fn find_head_size(cache: ValueRef) -> Option<usize> {
    let node = cache.consumers().find(|node| node.is("com.microsoft::GroupQueryAttention"))?;
    let packed_heads =
        if node.input(1).is_none() { node.int("kv_num_heads")?.checked_mul(2)? } else { 0 };
    let head_count = node.int("num_heads")?.checked_add(packed_heads)?;
    node.input(0)?.dim(-1)?.fixed()?.checked_div(head_count)?.try_into().ok()
}

/// A name that two axes share is no proof that they are equal, but inputs that respect it are valid.
fn assign_axes(inputs: &mut [Input]) {
    let has_tokens = inputs.iter().any(Input::is_tokens);
    let has_sequence =
        inputs.iter().any(|input| matches!(input.role, Role::Positions(_) | Role::Cache { .. }));
    let mut named: Vec<(String, Axis)> = Vec::new();
    for input in inputs.iter_mut().filter(|input| input.axes.len() > 1) {
        let is_cache = matches!(input.role, Role::Cache { .. });
        let mut free = input.iter_free_axes();
        let length = match input.role {
            Role::Cache { grows: true, .. } => free.next_back().map(|axis| (axis, Axis::Past)),
            Role::Tokens(_) | Role::Positions(_) => {
                free.next_back().filter(|&axis| axis > 0).map(|axis| (axis, Axis::New))
            }
            Role::Other
                if !has_tokens
                    && has_sequence
                    && input.axes.len() == 3
                    && input.axes[1] == Axis::Free =>
            {
                Some((1, Axis::New))
            }
            _ => None,
        };
        let batch = input.iter_free_axes().next().filter(|&axis| {
            (axis == 0 || is_cache && axis == 1) && length.is_none_or(|(other, _)| other != axis)
        });
        for (index, axis) in batch.map(|axis| (axis, Axis::Batch)).into_iter().chain(length) {
            input.axes[index] = axis;
            named.push((input.axis_names[index].clone(), axis));
        }
    }
    let shared: Vec<String> = (inputs.iter().filter(|input| input.role != Role::Mask))
        .flat_map(|input| input.iter_free_axes().map(|axis| input.axis_names[axis].clone()))
        .collect();
    let batch_names: Vec<&String> =
        named.iter().filter(|(_, axis)| *axis == Axis::Batch).map(|(name, _)| name).collect();
    let has_cache = named.iter().any(|(_, axis)| *axis == Axis::Past);
    for input in inputs {
        for index in input.iter_free_axes() {
            let name = &input.axis_names[index];
            let known = named
                .iter()
                .find(|(other, axis)| other == name && !name.is_empty() && *axis != Axis::Past)
                .map(|(_, axis)| *axis);
            let is_last = index + 1 == input.axes.len();
            input.axes[index] = match (&input.role, known) {
                (Role::Mask, Some(Axis::New)) if is_last && has_cache => Axis::Total,
                (_, Some(axis)) => axis,
                (Role::Mask, None) if name.is_empty() || !shared.contains(name) => {
                    if is_last {
                        Axis::Total
                    } else {
                        Axis::New
                    }
                }
                (Role::Tokens(_) | Role::Positions(_), None) => Axis::New,
                _ => Axis::Free,
            };
        }
        if input.axes == [Axis::Batch] && input.dtype.is_integer() && !input.is_tokens() {
            input.role = Role::Lengths;
        }
        let is_alone = batch_names.len() > 1
            && batch_names.iter().filter(|name| Some(**name) == input.axis_names.first()).count()
                == 1;
        if input.is_tokens() && input.axes.first() == Some(&Axis::Batch) && is_alone {
            input.axes[0] = Axis::Rows;
        }
    }
}
