//! Fuses LayerNorm and RMSNorm, matched from the square root that both contain.

use onnxforge_ir::tensor::ScalarValues;
use onnxforge_ir::{DType, Dim, NodeRef, Tensor, ValueId, ValueRef, ops};

use super::formula::{Formula, trace_backward, trace_forward};
use crate::analysis::mean::may_have_large_mean;
use crate::diagnostics::{Category, RuleKind};
use crate::fuse::support::require_operator;
use crate::rewrite::{Patch, Rule, Site, ensure};
use crate::workarounds::LAYER_NORM_CANCELLATION;

const FUSE_LAYER_NORM: RuleKind = Category::Fusion.kind("fuse-layer-norm", "layer norm");
const FUSE_RMS_NORM: RuleKind = Category::Fusion.kind("fuse-rms-norm", "RMS norm");

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(FUSE_LAYER_NORM, "Sqrt Pow", &|at| fuse_norm(at, true)),
    Rule::with_kind(FUSE_RMS_NORM, "Sqrt Pow", &|at| fuse_norm(at, false)),
];

/// y = γ · (x − mean(x)) / √(mean((x − mean(x))²) + ε) + β, or without centering and β, y = γ · x /
/// √(mean(x²) + ε). The means are over the last axes, which have fixed lengths.
fn fuse_norm(at: &Site, is_centered: bool) -> Option<Patch> {
    // The exponent with which the root's output has to enter the result.
    let exponent = match at.input(1).map(ValueRef::scalar) {
        None | Some(Some(0.5)) => -1,
        Some(Some(-0.5)) => 1,
        _ => return None,
    };
    let (
        Variance { squares: variance, base: deviation, correction, nodes: variance_nodes },
        epsilon,
    ) = Variance::match_with_offset(at.input(0)?)?;
    // The mean of a centered value is zero, so its correction is too.
    let subtracted = match_centering(deviation, &variance);
    let may_keep_centering = subtracted.is_some();
    let (centering, correction) =
        if may_keep_centering { (subtracted, correction) } else { (correction, None) };
    ensure(centering.is_some() == is_centered)?;
    let x = centering.as_ref().map_or(deviation, |mean| mean.input);
    let (root, dtype) = (at.output(0)?, x.dtype());
    let shape = x.shape()?;
    let first_axis = variance.axes.iter().position(|&is_reduced| is_reduced)?;
    let sizes = &shape[first_axis..];
    let variables: Vec<ValueId> =
        [x.id, root.id].into_iter().chain(centering.as_ref().map(|mean| mean.value.id)).collect();

    let mut last_match = None;
    for result in trace_forward(root) {
        let formula = Formula::from_value(result, &variables);
        let parameters = Parameters::from_formula(&formula, &variables, exponent, dtype);
        let is_valid = |id: &ValueId| is_parameter(at.resolve_id(*id), sizes, shape.len());
        if let Some(parameters) =
            parameters.filter(|found| found.gamma.iter().chain(&found.beta).all(is_valid))
        {
            last_match = Some((result, formula, parameters));
            // Any further step would be refused for this value's other consumers.
            if result.get_single_consumer().is_none() {
                break;
            }
        }
    }
    let (result, formula, Parameters { gamma, beta }) = last_match?;
    at.require(
        variance.axes[first_axis..].iter().all(|&is_reduced| is_reduced),
        "it is not over the last axes",
    )?;
    let dims: Option<Vec<usize>> = sizes.iter().map(|size| size.fixed()?.try_into().ok()).collect();
    let count = Dim::product(sizes).fixed().filter(|count| (2..1 << 24).contains(count));
    let Some((dims, count)) = dims.zip(count) else {
        return at.refuse("its axis has no fixed size above 1");
    };
    at.require(
        result.rank() == x.rank() && epsilon >= 0.0,
        "a constant in it has more axes than its input, or ε is negative",
    )?;
    require_operator(at, dtype, if is_centered { 17 } else { 23 })?;

    let mut patch = at.patch();
    let keeps_centering =
        may_keep_centering && at.config.needs(&LAYER_NORM_CANCELLATION) && may_have_large_mean(x);
    let mean_nodes = centering.into_iter().flat_map(|mean| mean.nodes);
    let centering_nodes: Vec<_> =
        mean_nodes.chain(deviation.producer().filter(|_| may_keep_centering)).collect();
    let is_replaced = |node: &NodeRef| !keeps_centering || !centering_nodes.contains(node);
    let nodes = centering_nodes.iter().copied().chain(variance_nodes).chain(variance.nodes);
    let nodes = nodes.chain(correction.into_iter().flat_map(|mean| mean.nodes));
    patch.consume(nodes.chain([at.node]).chain(formula.nodes).filter(is_replaced));
    let target: Vec<i64> = dims.iter().map(|&dim| dim as i64).collect();
    let [gamma, beta] =
        [gamma, beta].map(|parameter| parameter.map(|id| patch.reshape(id, &target)));
    let ones = || {
        Tensor::from_scalar_values(dtype, &dims, &ScalarValues::Floats(vec![1.0; count as usize]))
    };
    let gamma = gamma.or_else(|| Some(patch.constant(ones()?)))?;
    let op = if is_centered { "LayerNormalization" } else { "RMSNormalization" };
    let input = if keeps_centering { deviation.id } else { x.id };
    let norm = patch.node(op, [Some(input), Some(gamma), beta]);
    let y = norm.with("axis", -(dims.len() as i64)).with("epsilon", epsilon as f32).output();
    patch.replace(result.id, y);
    Some(patch)
}

/// `value` is the mean of `input` over `axes`, with `keepdims`.
struct Mean<'g> {
    value: ValueRef<'g>,
    input: ValueRef<'g>,
    axes: Vec<bool>,
    nodes: Vec<NodeRef<'g>>,
}

impl<'g> Mean<'g> {
    /// Matches `value` as a mean, or a sum divided by its count, plus a scalar offset.
    fn match_with_offset(value: ValueRef<'g>) -> Option<(Self, f64)> {
        let reduced = trace_backward(value).take(4).last()?;
        let reduce = reduced.producer().filter(|node| node.int("keepdims") != Some(0))?;
        let (input, shape) = (reduce.input(0)?, reduce.input(0)?.shape()?);
        let axes = match reduce.op() {
            "GlobalAveragePool" => (0..shape.len()).map(|axis| axis >= 2).collect(),
            _ => ops::reduced_axes(reduce)?,
        };
        let factor = match reduce.op() {
            "ReduceMean" | "GlobalAveragePool" => 1.0,
            "ReduceSum" => {
                let sizes = shape.iter().zip(&axes).filter(|(_, is_reduced)| **is_reduced);
                (Dim::product(sizes.map(|(size, _)| size)).fixed()? as f64).recip()
            }
            _ => return None,
        };
        let mut formula = Formula::from_value(value, &[reduced.id]);
        let offset = formula.coefficient(&[]).unwrap_or(0.0);
        formula.terms.retain(|(factors, _)| !factors.is_empty());
        ensure(formula.matches(&[(&[(reduced.id, 1)], factor)], input.dtype()))?;
        Some((Self { value, input, axes, nodes: [vec![reduce], formula.nodes].concat() }, offset))
    }
}

/// mean(base²), or mean(base²) − mean(base)², which may be clamped at zero.
struct Variance<'g> {
    squares: Mean<'g>,
    base: ValueRef<'g>,
    /// The mean of `base`, in the second form.
    correction: Option<Mean<'g>>,
    /// The nodes that belong to neither mean.
    nodes: Vec<NodeRef<'g>>,
}

impl<'g> Variance<'g> {
    /// Matches `value` as a variance plus a scalar offset.
    fn match_with_offset(value: ValueRef<'g>) -> Option<(Self, f64)> {
        let Some((squares, offset)) = Mean::match_with_offset(value) else {
            return Self::match_difference(value);
        };
        let (base, square) = match_square(squares.input)?;
        Some((Self { squares, base, correction: None, nodes: vec![square] }, offset))
    }

    fn match_difference(value: ValueRef<'g>) -> Option<(Self, f64)> {
        let split_scalar =
            |node: NodeRef<'g>| node.operands().find_map(|(x, other)| Some((x, other.scalar()?)));
        let add = value.get_producer_if("Add")?;
        let (clamped, offset) = split_scalar(add)?;
        let clamp = clamped.producer().filter(|node| node.is("Max") || node.is("Relu"));
        let difference = match clamp {
            Some(max) if max.is("Max") => split_scalar(max).filter(|&(_, floor)| floor == 0.0)?.0,
            Some(relu) => relu.input(0)?,
            None => clamped,
        };
        let subtract = difference.get_producer_if("Sub")?;
        let match_mean =
            |value| Mean::match_with_offset(value).filter(|(_, offset)| *offset == 0.0);
        let (mean, mean_square) = match_square(subtract.input(1)?)?;
        let ((squares, _), (mean, _)) = (match_mean(subtract.input(0)?)?, match_mean(mean)?);
        let (base, square) = match_square(squares.input)?;
        ensure(mean.input == base && mean.axes == squares.axes)?;
        let nodes = [square, mean_square, subtract, add].into_iter().chain(clamp).collect();
        Some((Self { squares, base, correction: Some(mean), nodes }, offset))
    }
}

/// The value that this is the square of, and the node that squares it.
fn match_square(value: ValueRef<'_>) -> Option<(ValueRef<'_>, NodeRef<'_>)> {
    let node = value.producer()?;
    let (base, other) = node.operands().next()?;
    (node.is("Mul") && base == other || node.is("Pow") && other.scalar() == Some(2.0))
        .then_some((base, node))
}

/// The mean that was subtracted, if `deviation` is x − mean(x) over the variance's axes.
fn match_centering<'g>(deviation: ValueRef<'g>, variance: &Mean) -> Option<Mean<'g>> {
    let (x, mean) = deviation.get_producer_if("Sub")?.operands().next()?;
    let (mean, offset) = Mean::match_with_offset(mean)?;
    (mean.input == x && mean.axes == variance.axes && offset == 0.0).then_some(mean)
}

struct Parameters {
    gamma: Option<ValueId>,
    beta: Option<ValueId>,
}

impl Parameters {
    /// `variables` are x, the root and, for LayerNorm, the mean.
    fn from_formula(
        formula: &Formula,
        variables: &[ValueId],
        exponent: i32,
        dtype: DType,
    ) -> Option<Self> {
        let others = formula.list_other_variables(variables);
        let is_beta =
            |&other: &ValueId| variables.len() == 3 && formula.coefficient(&[(other, 1)]).is_some();
        let beta = others.iter().copied().find(is_beta);
        let is_gamma = |&other: &ValueId| {
            formula
                .coefficient(&[(variables[0], 1), (variables[1], exponent), (other, 1)])
                .is_some()
        };
        let gamma = others.iter().copied().find(is_gamma);
        let scaled = |value: ValueId| {
            [(value, 1), (variables[1], exponent)]
                .into_iter()
                .chain(gamma.map(|gamma| (gamma, 1)))
                .collect()
        };
        let mut terms: Vec<(Vec<(ValueId, i32)>, f64)> = vec![(scaled(variables[0]), 1.0)];
        terms.extend(variables.get(2).map(|&mean| (scaled(mean), -1.0)));
        terms.extend(beta.map(|beta| (vec![(beta, 1)], 1.0)));
        let terms: Vec<_> =
            terms.iter().map(|(factors, coefficient)| (&factors[..], *coefficient)).collect();
        formula.matches(&terms, dtype).then_some(Self { gamma, beta })
    }
}

/// Whether `value` has the shape `sizes` of the normalized axes, and a rank of at most `rank`.
fn is_parameter(value: ValueRef, sizes: &[Dim], rank: usize) -> bool {
    let is_valid = |shape: Vec<Dim>| {
        shape.len() <= rank
            && shape.strip_suffix(sizes).is_some_and(|rest| rest.iter().all(|size| *size == 1))
    };
    value.shape().is_some_and(is_valid)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn layer_norm_is_fused() {
        check_passes(
            "fuse-norm",
            "
            input z: f32[4,4]
            x = LayerNormalization(z, f32[4]{1,1,1,1})
            m = ReduceMean(x, i64[1]{-1})
            d = Sub(x, m)
            q = Mul(d, d)
            v = ReduceMean(q, i64[1]{-1})
            e = Add(v, f32[]{1e-5})
            s = Sqrt(e)
            n = Div(d, s)
            g = Mul(n, f32[4]{1,2,3,4})
            y = Add(g, f32[4]{5,6,7,8})
            output y",
            expect![[r#"
                x: f32[4,4] = LayerNormalization(z, f32[4]{1.0,1.0,1.0,1.0})
                %0: f32[4] = Reshape(f32[4]{1.0,2.0,3.0,4.0}, i64[1]{4})
                %1: f32[4] = Reshape(f32[4]{5.0,6.0,7.0,8.0}, i64[1]{4})
                y: f32[4,4] = LayerNormalization<axis=-1, epsilon=1e-5>(x, %0, %1)
                output y
            "#]],
        );
    }

    #[test]
    fn centering_is_kept_if_the_mean_may_be_large() {
        check_passes(
            "fuse-norm",
            "
            input x: f32[4,4]
            m = ReduceMean(x, i64[1]{-1})
            d = Sub(x, m)
            q = Mul(d, d)
            v = ReduceMean(q, i64[1]{-1})
            e = Add(v, f32[]{1e-5})
            s = Sqrt(e)
            n = Div(d, s)
            g = Mul(n, f32[4]{1,2,3,4})
            y = Add(g, f32[4]{5,6,7,8})
            output y",
            expect![[r#"
                m: f32[4,1] = ReduceMean(x, i64[1]{-1})
                d: f32[4,4] = Sub(x, m)
                %0: f32[4] = Reshape(f32[4]{1.0,2.0,3.0,4.0}, i64[1]{4})
                %1: f32[4] = Reshape(f32[4]{5.0,6.0,7.0,8.0}, i64[1]{4})
                y: f32[4,4] = LayerNormalization<axis=-1, epsilon=1e-5>(d, %0, %1)
                output y
            "#]],
        );
    }

    #[test]
    fn mean_over_another_axis_stays_outside() {
        check_passes(
            "fuse-norm",
            "
            input x: f32[4,4]
            m = ReduceMean(x, i64[1]{0})
            d = Sub(x, m)
            q = Mul(d, d)
            v = ReduceMean(q, i64[1]{-1})
            e = Add(v, f32[]{1e-5})
            s = Sqrt(e)
            n = Div(d, s)
            g = Mul(n, f32[4]{1,2,3,4})
            y = Add(g, f32[4]{5,6,7,8})
            output y",
            expect![[r#"
                m: f32[1,4] = ReduceMean(x, i64[1]{0})
                d: f32[4,4] = Sub(x, m)
                %0: f32[4] = Reshape(f32[4]{1.0,2.0,3.0,4.0}, i64[1]{4})
                g: f32[4,4] = RMSNormalization<axis=-1, epsilon=1e-5>(d, %0)
                y: f32[4,4] = Add(g, f32[4]{5.0,6.0,7.0,8.0})
                output y
            "#]],
        );
    }

    #[test]
    fn rms_norm_needs_a_fixed_axis() {
        check_passes(
            "fuse-norm",
            "
            input x: f32[B,4]
            q = Pow(x, f32[]{2})
            v = ReduceMean(q, i64[1]{-1})
            e = Add(v, f32[]{1e-6})
            s = Sqrt(e)
            y = Div(x, s)
            output y",
            expect![[r#"
                y: f32[B,4] = RMSNormalization<axis=-1, epsilon=1e-6>(x, f32[4]{1.0,1.0,1.0,1.0})
                output y
            "#]],
        );
        check_unchanged(
            "fuse-norm",
            "
            input x: f32[B,N]
            q = Pow(x, f32[]{2})
            v = ReduceMean(q, i64[1]{-1})
            e = Add(v, f32[]{1e-6})
            s = Sqrt(e)
            y = Div(x, s)
            output y",
        );
    }
}
