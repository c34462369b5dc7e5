//! Fuses a quantized layer with the norm before it and the elementwise nodes after it into one call.

use itertools::Itertools;
use onnxforge_ir::ops::{self, OpTrait};
use onnxforge_ir::{Attr, DType, NodeRef, ValueRef};

use crate::kernel_calls::{INT4_LINEAR_CALL, INT8_LINEAR_CALL, MAX_SPLIT_COUNT};
use crate::lower::backend::KERNEL_CALL;
use crate::ops::{Encoding, LinearCallInputs, NormInputs, QUANTIZED_LINEAR, QuantizedInputs};
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULE: Rule = Rule::with_kind(KERNEL_CALL, QUANTIZED_LINEAR, &build_linear_call);

/// The nodes after a layer that its kernel computes, in the kernel's order.
struct Epilogue<'g> {
    /// The output of the last node so far.
    result: ValueRef<'g>,
    nodes: Vec<NodeRef<'g>>,
    attributes: Vec<(&'static str, Attr)>,
}

/// Split(activation(QuantizedLinear(norm(x)) + bias) + residual) = one call, where each part is
/// optional, all is f32, and no value in between has another consumer, except the norm's output.
fn build_linear_call(at: &Site) -> Option<Patch> {
    let (layer, output) = (QuantizedInputs::of(at.node), at.output(0)?);
    let op = match Encoding::of(at.node) {
        Encoding::Int8 if at.flag("transB") => INT8_LINEAR_CALL,
        Encoding::Int4 { block_size: 32.. } => INT4_LINEAR_CALL,
        _ => return None,
    };
    ensure(output.dtype() == DType::F32)?;
    ensure(
        layer.x?.rank() > Some(0) && layer.bias.is_none_or(|bias| is_channel_vector(bias, output)),
    )?;
    let mut epilogue = Epilogue { result: output, nodes: Vec::new(), attributes: Vec::new() };
    let bias = layer.bias.or_else(|| epilogue.take_addend(is_channel_vector));
    epilogue.take_gated_unit().or_else(|| epilogue.take_activation());
    let residual = epilogue.take_addend(|addend, y| addend != y && addend.has_shape_of(y));
    let mut outputs = epilogue.take_split().unwrap_or_else(|| vec![epilogue.result]);

    let x = layer.x?;
    let is_shared = x.uses().len() > 1;
    // A residual may depend on the norm's output, which the call would then both need and compute.
    let norm = x.producer().filter(|&norm| {
        is_row_norm(norm) && norm.scope() == at.scope() && !(is_shared && residual.is_some())
    });
    let prologue = norm.map(|norm| NormInputs::of(norm).ids()).unwrap_or_default();
    outputs.extend(norm.filter(|_| is_shared).map(|_| x));

    let QuantizedInputs { weight, weight_scale, rotation, smoothing, means, block_scale, .. } =
        layer.ids();
    let inputs = LinearCallInputs {
        x: prologue.x.or(Some(x.id)),
        weight,
        weight_scale,
        rotation,
        bias: bias.map(|bias| bias.id),
        smoothing,
        means,
        gamma: prologue.gamma,
        beta: prologue.beta,
        gate: None,
        residual: residual.map(|residual| residual.id),
        block_scale,
    };
    let mut patch = at.patch();
    patch.consume(epilogue.nodes.iter().copied().chain(norm));
    let call = (patch.node(op, inputs))
        .with("K", at.int("K")?)
        .with_some("block_size", at.int("block_size"))
        .with_some(
            "norm",
            norm.map(|norm| if norm.is("LayerNormalization") { "layer" } else { "rms" }),
        )
        .with_some("epsilon", norm.and_then(|norm| norm.float("epsilon")));
    let call =
        epilogue.attributes.into_iter().fold(call, |call, (name, value)| call.with(name, value));
    let results = call.inherit_root_name().outputs(outputs.len());
    outputs.iter().zip(results).for_each(|(old, new)| patch.replace(old.id, new));
    Some(patch)
}

/// Whether `vector` is an f32 constant with one element for each channel of `y`.
fn is_channel_vector(vector: ValueRef, y: ValueRef) -> bool {
    vector.constant().is_some()
        && vector.dtype() == DType::F32
        && vector.dims().map(|[size]| size) == y.dim(-1)
}

fn is_last_axis(axis: i64, x: ValueRef) -> bool {
    x.rank().is_some_and(|rank| ops::axis(axis, rank).is_some_and(|axis| axis + 1 == rank))
}

fn is_row_norm(norm: NodeRef) -> bool {
    norm.has_trait(OpTrait::Normalization)
        && norm.outputs().count() == 1
        && NormInputs::of(norm).x.is_some_and(|x| {
            x.dtype() == DType::F32
                && is_last_axis(norm.int("axis").unwrap_or(-1), x)
                && norm.inputs().skip(1).all(|parameter| is_channel_vector(parameter, x))
        })
}

/// The kernel's attributes for `node`, if it is an activation that the kernel has.
fn get_activation_attributes(node: NodeRef) -> Option<Vec<(&'static str, Attr)>> {
    let name = match node.op() {
        "Relu" => "relu",
        "Gelu" if node.text("approximate") == Some("tanh") => "gelu_tanh",
        "Gelu" => "gelu",
        "Swish" => "swish",
        _ => return None,
    };
    let alpha = node.is("Swish").then(|| ("alpha", node.float("alpha").unwrap_or(1.0).into()));
    Some([("activation", name.into())].into_iter().chain(alpha).collect())
}

impl<'g> Epilogue<'g> {
    fn take(&mut self, nodes: &[NodeRef<'g>]) -> Option<()> {
        self.result = nodes.last()?.output(0)?;
        self.nodes.extend(nodes);
        Some(())
    }

    /// Takes an addition whose other operand satisfies `is_match(addend, result)`.
    fn take_addend(&mut self, is_match: fn(ValueRef, ValueRef) -> bool) -> Option<ValueRef<'g>> {
        let add = self.result.get_single_consumer().filter(|node| node.has_trait(OpTrait::Sum))?;
        let (_, addend) =
            add.operands().find(|&(y, addend)| y == self.result && is_match(addend, y))?;
        self.take(&[add]).map(|()| addend)
    }

    fn take_activation(&mut self) -> Option<()> {
        let activation = self.result.get_single_consumer()?;
        self.attributes.extend(get_activation_attributes(activation)?);
        self.take(&[activation])
    }

    /// Takes activation(first half) ⊙ second half.
    fn take_gated_unit(&mut self) -> Option<()> {
        let (split, widths) = self.find_split().filter(|(_, widths)| widths.len() == 2)?;
        let activation =
            split.output(0)?.get_single_consumer().filter(|_| widths[0] == widths[1])?;
        let mul = activation.output(0)?.get_single_consumer().filter(|node| node.is("Mul"))?;
        ensure(split.output(1)?.get_single_consumer() == Some(mul))?;
        self.attributes.extend(get_activation_attributes(activation)?);
        self.attributes.push(("gated", 1.into()));
        self.take(&[split, activation, mul])
    }

    fn take_split(&mut self) -> Option<Vec<ValueRef<'g>>> {
        let (split, widths) =
            self.find_split().filter(|(_, widths)| widths.len() <= MAX_SPLIT_COUNT)?;
        self.attributes.push(("split", widths.into()));
        self.take(&[split]).map(|()| split.outputs().collect_vec())
    }

    /// A Split of the channels into parts of fixed, positive widths.
    fn find_split(&self) -> Option<(NodeRef<'g>, Vec<i64>)> {
        let split = self.result.get_single_consumer().filter(|node| node.is("Split"))?;
        ensure(is_last_axis(split.int("axis").unwrap_or(0), self.result))?;
        let get_width = |index| split.output(index)?.dim(-1)?.fixed().filter(|&width| width > 0);
        Some((split, (0..split.output_ids().len()).map(get_width).collect::<Option<_>>()?))
    }
}
