//! Adjacent operators, merged or kept apart as measures faster in ONNX Runtime (`benches/merges.py`).
//! These rules work on lowered operators.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{Model, NodeRef, Result, Role, ValueRef};

use crate::context::{BuiltinPass, Context};
use crate::diagnostics::{Category, RuleKind};
use crate::ops::contrib;
use crate::rewrite::{self, Patch, Rule, Site, ensure, get_single_use_producer};

pub(crate) const MERGE_NEIGHBOURS: BuiltinPass = BuiltinPass {
    name: "merge-neighbours",
    summary: "merge a bias into GELU, and pick the fastest form of each residual addition",
    run: |model, context| {
        let residual = Rule::with_kind(
            RESIDUAL,
            "LayerNormalization onnxforge::LinearInt8V1 onnxforge::LinearInt4V1",
            &rewrite_residual_add,
        );
        rewrite::apply(&[BIAS_GELU_RULES, &[residual]].concat(), model, context)
    },
};

const BIAS_GELU: RuleKind = Category::Merge.kind("merge-bias-gelu", "bias + GELU");
const RESIDUAL: RuleKind = Category::Change
    .kind("rewrite-residual-add", "residual additions before a layer norm rewritten to run faster");

const BIAS_GELU_RULES: &[Rule] = &[
    Rule::with_kind(BIAS_GELU, contrib::GELU, &merge_bias_gelu),
    Rule::with_kind(BIAS_GELU, contrib::FAST_GELU, &merge_bias_gelu),
];

/// A call's result may be the input of a norm, which is not in its body.
pub(super) fn merge_in_function_body(model: &mut Model, context: &mut Context) -> Result<()> {
    let is_residual = |at: &Site| {
        at.inputs().all(|term| term.rank() >= Some(2))
            && at.output(0).is_some_and(ValueRef::is_graph_output)
    };
    let rewrite_result = |at: &Site| is_residual(at).then(|| rewrite_add(at.node))?;
    rewrite::apply(
        &[BIAS_GELU_RULES, &[Rule::with_kind(RESIDUAL, "Add", &rewrite_result)]].concat(),
        model,
        context,
    )
}

/// GELU(x + b) = BiasGelu(x, b), for a vector b that no node computes, as long as x's last axis.
fn merge_bias_gelu(at: &Site) -> Option<Patch> {
    let add = get_single_use_producer(at.input(0).filter(|_| at.input_id(1).is_none())?, "Add")?;
    let (x, bias) = add.operands().find(|(x, bias)| {
        (bias.constant().is_some() || bias.is_input())
            && x.dim(-1).is_some_and(|width| bias.dims() == Some([width]))
    })?;
    let mut patch = at.patch();
    patch.consume([add]);
    let op = if at.is(contrib::GELU) { contrib::BIAS_GELU } else { contrib::FAST_GELU };
    let y = patch.op(op, [x.id, bias.id]);
    patch.finish(y)
}

/// LayerNorm(a + b) = LayerNorm(Sum(a, b)). ONNX Runtime merges an Add into SkipLayerNormalization
/// when it loads the model, and that kernel is several times slower than the two that it replaces.
///
/// Sum runs on one thread, so after an int8 MatMul a Sub is used.
fn rewrite_residual_add(at: &Site) -> Option<Patch> {
    ensure(at.is("LayerNormalization") || at.text("norm") == Some("layer"))?;
    let add = at.input(0)?.producer().filter(|add| add.has_trait(OpTrait::Sum))?;
    ensure(add.scope() == at.scope() && add.input_ids().len() == 2)?;
    ensure(add.inputs().all(|term| term.rank() >= Some(2)))?;
    rewrite_add(add)
}

fn rewrite_add(add: NodeRef) -> Option<Patch> {
    let rewrite_as_sub = |(residual, term)| {
        subtract_negated_bias(add, residual, term)
            .or_else(|| subtract_negated_matmul(add, residual, term))
    };
    add.operands().find_map(rewrite_as_sub).or_else(|| {
        let mut patch = Patch::new(add);
        patch.node_like(add, add.input_ids().to_vec()).renamed("Sum").replacing(add);
        add.is("Add").then_some(patch)
    })
}

/// a + (y + bias) = y − (−bias − a).
fn subtract_negated_bias(sum: NodeRef, residual: ValueRef, term: ValueRef) -> Option<Patch> {
    let (y, bias) = get_single_use_producer(term, "Add")?.operands().find(|(y, bias)| {
        bias.rank() <= Some(1) && y.producer().is_some_and(|node| node.role == Role::RowScale)
    })?;
    let mut patch = Patch::new(sum);
    let negated = patch.op("Neg", [bias.id]);
    let negated = patch.op("Sub", [negated, residual.id]);
    let difference = patch.op("Sub", [y.id, negated]);
    patch.finish(difference)
}

/// a + y = a − (−y), where QGemm changes its sign at no cost.
fn subtract_negated_matmul(sum: NodeRef, residual: ValueRef, term: ValueRef) -> Option<Patch> {
    let scaling =
        get_single_use_producer(term, "Mul").filter(|node| node.role == Role::RowScale)?;
    let reshape = get_single_use_producer(scaling.input(0)?, "Reshape")?;
    let gemm = get_single_use_producer(reshape.input(0)?, contrib::Q_GEMM)?;
    // Further inputs are a bias and the output's quantization.
    ensure(gemm.input_ids().len() == 6)?;
    let mut patch = Patch::new(sum);
    let mut negated = (patch.node_like(gemm, gemm.input_ids().to_vec()))
        .with("alpha", -gemm.float("alpha").unwrap_or(1.0))
        .named_like(gemm)
        .output();
    for node in [reshape, scaling] {
        negated = patch.node_like(node, [negated, node.input_id(1)?]).output();
    }
    let difference = patch.op("Sub", [residual.id, negated]);
    patch.finish(difference)
}
