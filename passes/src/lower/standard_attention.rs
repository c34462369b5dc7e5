//! The internal attention node as the standard Attention of opset 23, and what all forms share.

use onnxforge_ir::{DType, NodeRef, Role, ValueId, ValueRef};

use crate::analysis::mask_range::{build_finite_bias, get_finite_floor, get_lower_bound};
use crate::kernel_calls::PLAN_ATTRIBUTE;
use crate::ops::AttentionInputs;
use crate::rewrite::{Patch, Site, ensure};
use crate::workarounds::{COMPUTED_EMPTY_PAST, LOWEST_FLOAT_ROW};

/// The first opset with the standard Attention.
pub(super) const ATTENTION_OPSET: i64 = 23;

/// The head counts and sizes of an internal attention node.
pub(super) struct AttentionDims {
    pub heads: i64,
    pub kv_heads: i64,
    pub key_size: i64,
    pub value_size: i64,
}

impl AttentionDims {
    pub fn of(node: NodeRef) -> Option<Self> {
        let (heads, kv_heads) = (node.int("heads")?, node.int("kv_heads")?);
        let query_width = AttentionInputs::of(node).query?.dim(2)?.fixed()?;
        let output_width = node.output(0)?.dim(2)?.fixed()?;
        ensure((1..1 << 24).contains(&heads) && kv_heads > 0 && heads % kv_heads == 0)?;
        Some(Self {
            heads,
            kv_heads,
            key_size: query_width / heads,
            value_size: output_width / heads,
        })
    }

    /// The keys and the values of all steps so far, each as `[B, M, T, size]`.
    pub fn build_present(&self, patch: &mut Patch, node: NodeRef) -> Option<[ValueId; 2]> {
        let inputs = AttentionInputs::of(node);
        let key =
            append_to_past(patch, inputs.past_key, inputs.key?, [self.kv_heads, self.key_size])?;
        let value = append_to_past(
            patch,
            inputs.past_value,
            inputs.value?,
            [self.kv_heads, self.value_size],
        )?;
        Some([key, value])
    }
}

/// Concat(past, new), with `new` split into heads if it is not.
pub(super) fn append_to_past(
    patch: &mut Patch,
    past: Option<ValueRef>,
    new: ValueRef,
    [heads, head_size]: [i64; 2],
) -> Option<ValueId> {
    let new = if new.rank()? == 4 { new.id } else { patch.split_heads(new.id, heads, head_size) };
    Some(patch.concat(&past.map(|past| past.id).into_iter().chain([new]).collect::<Vec<_>>(), 2))
}

pub(super) fn get_output_count(node: NodeRef) -> usize {
    if AttentionInputs::of(node).past_key.is_some() || node.outputs().count() > 1 { 3 } else { 1 }
}

/// Whether a row of `bias` may hold only the lowest float; see [`LOWEST_FLOAT_ROW`].
pub(super) fn may_be_lowest_float(bias: ValueRef) -> bool {
    bias.dtype() == DType::F32 && get_lower_bound(bias) < get_finite_floor(DType::F32)
}

/// Whether there is no past, or else as many new keys as queries.
pub(super) fn appends_one_key_per_query(node: NodeRef) -> bool {
    let AttentionInputs { query, key, past_key, .. } = AttentionInputs::of(node);
    let [query_count, key_count] = [query, key].map(|operand| operand?.dim(-2));
    past_key.is_none() || query_count.is_some() && query_count == key_count
}

/// What the standard Attention needs around it, by what is known about the node's operands.
pub(super) struct StandardPlan {
    clamps_bias: bool,
    may_have_infinite_row: bool,
    concatenates_outside: bool,
}

impl StandardPlan {
    /// In a function body the operands are opaque, and the node brings the plan of its call.
    pub fn of(at: &Site) -> Self {
        if let Some(&[clamps, is_infinite, concatenates]) = at.ints(PLAN_ATTRIBUTE) {
            return Self {
                clamps_bias: clamps != 0,
                may_have_infinite_row: is_infinite != 0,
                concatenates_outside: concatenates != 0,
            };
        }
        let AttentionInputs { bias, past_key, .. } = AttentionInputs::of(at.node);
        Self {
            clamps_bias: at.config.needs(&LOWEST_FLOAT_ROW)
                && bias.is_some_and(may_be_lowest_float),
            may_have_infinite_row: bias.is_some_and(|bias| get_lower_bound(bias).is_infinite()),
            // The guard against empty inputs needs new keys wherever there are queries.
            concatenates_outside: at.config.needs(&COMPUTED_EMPTY_PAST)
                && past_key.is_some_and(is_computed)
                || !appends_one_key_per_query(at.node),
        }
    }

    pub fn to_ints(&self) -> Vec<i64> {
        [self.clamps_bias, self.may_have_infinite_row, self.concatenates_outside]
            .map(i64::from)
            .into()
    }
}

pub(super) fn build_standard_attention(at: &Site, patch: &mut Patch) -> Option<Vec<ValueId>> {
    let StandardPlan { clamps_bias, may_have_infinite_row, concatenates_outside } =
        StandardPlan::of(at);
    let operands = AttentionInputs::of(at.node);
    let mut inputs = operands.ids();
    if let Some(bias) = operands.bias.filter(|_| clamps_bias) {
        let mut with_nan = bias.id;
        if may_have_infinite_row {
            // A row of -∞ gives NaN, as it did in the model: its maximum less itself is NaN, not 0.
            let reduce_inputs = [bias.id, patch.ints(&[3])];
            let row_max = patch.op("ReduceMax", reduce_inputs);
            let nan_if_masked = patch.op("Sub", [row_max, row_max]);
            with_nan = patch.op("Add", [bias.id, nan_if_masked]);
        }
        inputs.bias = Some(build_finite_bias(patch, with_nan, DType::F32)?);
    }
    // Keys that come split into heads are a cache, which would be far more to copy than the query.
    let is_split = concatenates_outside || operands.key?.rank() == Some(4);
    let split_dims = if is_split { Some(AttentionDims::of(at.node)?) } else { None };
    let mut present = Vec::new();
    if let Some(dims) = &split_dims {
        if concatenates_outside {
            present = dims.build_present(patch, at.node)?.into();
            let (key, value) = (Some(present[0]), Some(present[1]));
            inputs = AttentionInputs { key, value, past_key: None, past_value: None, ..inputs };
        }
        inputs.query = Some(patch.split_heads(inputs.query?, dims.heads, dims.key_size));
    }
    let mut outputs = (patch.node("Attention", inputs))
        .with_some("q_num_heads", at.int("heads").filter(|_| !is_split))
        .with_some("kv_num_heads", at.int("kv_heads").filter(|_| !is_split))
        .with("scale", at.float("scale")?)
        .with_some("softcap", at.float("softcap"))
        .with_role(Role::LoweredAttention)
        .inherit_root_name()
        .outputs(if concatenates_outside { 1 } else { get_output_count(at.node) });
    if let Some(dims) = &split_dims {
        outputs[0] = patch.merge_heads(outputs[0], dims.heads * dims.value_size);
    }
    Some([outputs, present].concat())
}

/// Whether a node allocates `value`. A Reshape shares the buffer of its input.
fn is_computed(value: ValueRef) -> bool {
    let source = value.get_producer_if("Reshape").and_then(|reshape| reshape.input(0));
    source.filter(|source| source.is_input()).unwrap_or(value).producer().is_some()
}
