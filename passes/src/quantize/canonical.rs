//! Rewrites layers into `x · W` for a constant matrix W, the form that gets integer arithmetic. A
//! layer that would stay in float is not rewritten.

use itertools::Itertools;
use onnxforge_ir::{DType, Dim, Model, NodeRef, Result, Tensor, ValueId, ValueRef};

use super::candidates::{MIN_ELEMENTS, find_weight_source, get_matrix_dims};
use super::prepare::Arithmetic;
use super::selection::{Filter, Selection};
use super::sensitive::SensitiveWeights;
use crate::analysis::constants::find_viewed_constant;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};
use crate::ops::LayerInputs;
use crate::rewrite::{self, Patch, Rule, Site, ensure};

const KIND: RuleKind = Category::Routine.kind("canonicalize-weight", "layers written as x · W");
/// Below this size of each matrix, one float MatMul on the whole batch is faster.
const MIN_SPLIT_ELEMENTS: usize = 1 << 16;
/// From this size on, an int8 layer between two Transposes is faster than a Conv at every length.
const MIN_POINTWISE_ELEMENTS: usize = 1 << 20;

struct Eligibility {
    filter: Filter,
    sensitive: SensitiveWeights,
}

impl Eligibility {
    /// The constant behind `operand`, if the user and the sensitivity analysis let it be rounded.
    fn get_weight<'g>(&self, layer: NodeRef, operand: ValueRef<'g>) -> Option<&'g Tensor> {
        let (source, _, names) = find_weight_source(operand);
        let tensor = source
            .constant()
            .filter(|tensor| tensor.len() >= MIN_ELEMENTS && tensor.rank() >= 2)?;
        ensure(
            !layer.role.is_quantization() && self.filter.get_skip_reason(layer, &names).is_none(),
        )?;
        let matrix =
            tensor.matrix().filter(|_| layer.is("Conv")).or_else(|| tensor.flat_matrix())?;
        self.sensitive.get_skip_reason(layer, &matrix).is_none().then_some(tensor)
    }
}

pub(super) fn run(
    model: &mut Model,
    context: &mut Context,
    selection: &Selection,
    arithmetic: Arithmetic,
) -> Result<()> {
    let is_rewritable = |node: NodeRef| match node.op() {
        "MatMul" | "Gemm" => node
            .input(1)
            .is_some_and(|weight| weight.rank() > Some(2) || weight.constant().is_none()),
        "Conv" => selection.all_weights,
        _ => false,
    };
    if arithmetic == Arithmetic::Float || !model.graph.nodes().any(is_rewritable) {
        return Ok(());
    }
    let eligibility = Eligibility {
        filter: selection.filter(&model.graph)?,
        sensitive: SensitiveWeights::new(&model.graph),
    };
    let has_fast_linear = arithmetic == Arithmetic::Int8 && context.config.capabilities.has_kernels;
    let hoist = |at: &Site| hoist_broadcast(at, &eligibility);
    let swap = |at: &Site| swap_operands(at, &eligibility);
    let split = |at: &Site| split_batch(at, &eligibility);
    let convert = |at: &Site| {
        ensure(selection.all_weights && has_fast_linear)?;
        convert_pointwise_conv(at, &eligibility)
    };
    let rules = [
        Rule::with_kind(KIND, "MatMul", &hoist),
        Rule::with_kind(KIND, "MatMul Gemm", &swap),
        Rule::with_kind(KIND, "MatMul", &split),
        Rule::with_kind(KIND, "Conv", &convert),
    ];
    rewrite::apply(&rules, model, context)
}

fn transpose_last_axes(patch: &mut Patch, x: ValueId, rank: usize) -> ValueId {
    let mut perm = (0..rank as i64).collect_vec();
    perm.swap(rank - 2, rank - 1);
    patch.transpose(x, &perm)
}

/// x · Expand(W, [batch…, K, N]) = Expand(x · W, [batch…, 1, 1]), and likewise for a Tile of one matrix.
fn hoist_broadcast(at: &Site, eligibility: &Eligibility) -> Option<Patch> {
    let (x, broadcast) = (at.input(0).filter(|x| x.rank() >= Some(2))?, at.input(1)?);
    let copy = broadcast.producer().filter(|node| node.is("Expand") || node.is("Tile"))?;
    let weight = copy.input(0)?;
    eligibility.get_weight(at.node, weight)?;
    let (dims, shape) = (get_matrix_dims(weight)?, broadcast.shape()?);
    // An Expand cannot change a size above 1, whatever inference knows of its target.
    ensure(shape.ends_with(&dims) || copy.is("Expand") && !dims.contains(&Dim::ONE))?;
    let mut patch = at.patch();
    let added_axes = (0..weight.rank()?.saturating_sub(x.rank()?) as i64).collect_vec();
    let x = patch.unsqueeze(x.id, &added_axes);
    let product = patch.node("MatMul", [x, weight.id]).inherit_root_name().output();
    #[expect(clippy::reversed_empty_ranges, reason = "a negative end counts from the last element")]
    let target = [patch.slice(copy.input_id(1)?, 0, 0..-2), patch.ints(&[1, 1])];
    let y = patch.expand(product, &target);
    patch.finish(y)
}

/// W · x = (xᵀ · Wᵀ)ᵀ, for a constant matrix W.
fn swap_operands(at: &Site, eligibility: &Eligibility) -> Option<Patch> {
    let (weight, x) = (at.input(0)?, at.input(1).filter(|&x| find_viewed_constant(x).is_none())?);
    eligibility.get_weight(at.node, weight)?;
    let (rank, mut patch) = (x.rank().filter(|_| weight.rank() == Some(2))?, at.patch());
    if at.is("Gemm") {
        ensure(rank == 2)?;
        let bias = at.input_id(2).map(|bias| {
            let two_axes = patch.ints(&[1, 1]);
            let matrix = patch.expand(bias, &[two_axes]);
            patch.transpose(matrix, &[1, 0])
        });
        let gemm = (patch.node_like(at.node, [Some(x.id), Some(weight.id), bias]))
            .with("transA", i64::from(!at.flag("transB")))
            .with("transB", i64::from(!at.flag("transA")));
        let product = gemm.inherit_root_name().output();
        let y = patch.transpose(product, &[1, 0]);
        return patch.finish(y);
    }
    let transpose =
        |patch: &mut Patch, x| if rank < 2 { x } else { transpose_last_axes(patch, x, rank) };
    let operands = [transpose(&mut patch, x.id), patch.transpose(weight.id, &[1, 0])];
    let product = patch.node("MatMul", operands).inherit_root_name().output();
    let y = transpose(&mut patch, product);
    patch.finish(y)
}

/// x · W = Concat(xᵢ · Wᵢ), where W is a batch of large matrices along one axis, and has no other use.
fn split_batch(at: &Site, eligibility: &Eligibility) -> Option<Patch> {
    let (x, weight) = (
        at.input(0)?,
        at.input(1).filter(|own| own.constant().is_some() && own.uses().len() == 1)?,
    );
    let (batch, &[inner, columns]) = weight.constant()?.dims().split_last_chunk()?;
    let (index, &count) =
        batch.iter().enumerate().filter(|(_, size)| **size != 1).exactly_one().ok()?;
    ensure(inner * columns >= MIN_SPLIT_ELEMENTS && x.rank()? >= 2)?;
    let tensor = eligibility.get_weight(at.node, weight)?;
    let stacked = tensor.materialized().flat_matrix()?.transposed()?;

    let (axis, mut patch) = (index as i64 - tensor.rank() as i64, at.patch());
    let added_axes = (0..tensor.rank().saturating_sub(x.rank()?) as i64).collect_vec();
    let mut aligned = patch.unsqueeze(x.id, &added_axes);
    let parts = match x.dim(axis).unwrap_or(Dim::ONE).fixed() {
        Some(1) => vec![aligned; count],
        size => {
            if size != Some(count as i64) {
                let target =
                    patch.ints(&[vec![count as i64], vec![1; (-axis - 1) as usize]].concat());
                aligned = patch.expand(aligned, &[target]);
            }
            patch
                .node("Split", [aligned])
                .with("axis", axis)
                .with("num_outputs", count as i64)
                .outputs(count)
        }
    };
    let mut products = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        let matrix = stacked.slice_columns(index * inner..(index + 1) * inner).transposed()?;
        let matrix = patch.named_constant(weight.name.clone(), matrix.into_tensor(tensor.dtype()));
        let matmul = patch.node("MatMul", [part, matrix]).with_origins_of([at.node]);
        products.push(matmul.with_origin_value(at.output(0)).output());
    }
    let y = patch.concat(&products, axis);
    patch.finish(y)
}

/// Conv(x, W) = (xᵀ · Wᵀ)ᵀ, for a large 1-D kernel of length 1 without groups, stride or padding.
/// With more axes, the runtime's blocked layout and fused activations would be lost.
fn convert_pointwise_conv(at: &Site, eligibility: &Eligibility) -> Option<Patch> {
    let LayerInputs { x, weight, bias } = LayerInputs::of(at.node);
    let weight = weight.filter(|own| own.dtype() == DType::F32 && own.uses().len() == 1)?;
    let &[outputs, inputs, 1] = weight.constant()?.dims() else { return None };
    let is_uniform =
        |name, expected| at.ints(name).unwrap_or_default().iter().all(|&own| own == expected);
    ensure(outputs * inputs >= MIN_POINTWISE_ELEMENTS && at.int("group").unwrap_or(1) == 1)?;
    ensure(is_uniform("strides", 1) && is_uniform("pads", 0))?;
    let matrix = eligibility.get_weight(at.node, weight)?.reshaped(&[outputs, inputs])?;
    let matrix =
        if matrix.matrix()?.transposed().is_some() { matrix } else { matrix.materialized() };

    let mut patch = at.patch();
    let matrix = patch.named_constant(weight.name.clone(), matrix);
    let operands = [patch.transpose(x?.id, &[0, 2, 1]), patch.transpose(matrix, &[1, 0])];
    let matmul = patch.node("MatMul", operands).named_after(at.node);
    let product = matmul.with_origin_value(at.output(0)).output();
    let biased = bias.map_or(product, |bias| patch.op("Add", [product, bias.id]));
    let y = patch.transpose(biased, &[0, 2, 1]);
    patch.finish(y)
}
