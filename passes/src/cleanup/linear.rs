//! Canonicalizes a linear layer on a flattened tensor to a MatMul.

use onnxforge_ir::Dim;
use onnxforge_ir::ops::OpTrait;

use crate::diagnostics::SHORTEN_CHAIN;
use crate::ops::LayerInputs;
use crate::rewrite::{Patch, Rule, Site, ensure};

pub(super) const RULES: &[Rule] = &[Rule::with_kind(SHORTEN_CHAIN, "Reshape", &unflatten_linear)];

/// Reshape(Gemm(Reshape(x, [-1, K]), W, b), [..., N]) = MatMul(x, W) + b, for a plain Gemm whose
/// result gets the leading axes of x back, and a bias that is one row.
fn unflatten_linear(at: &Site) -> Option<Patch> {
    let gemm = at.input(0)?.producer().filter(|node| node.has_trait(OpTrait::MatMul))?;
    gemm.output(0)?.get_single_consumer()?;
    let is_plain = |factor| gemm.float(factor).is_none_or(|factor| factor == 1.0);
    ensure(
        is_plain("alpha")
            && (is_plain("beta") || gemm.input(2).is_none())
            && !gemm.flag("transA")
            && !gemm.role.is_quantization(),
    )?;
    let inputs = LayerInputs::of(gemm);
    let (flat, weight) = (inputs.x?, inputs.weight?);
    let x = flat.producer().filter(|node| node.has_trait(OpTrait::Reshape))?.input(0)?;
    let ([_, inner], [_, columns]) = (flat.dims()?, gemm.output(0)?.dims()?);
    let (before, after) = (x.shape()?, at.output(0)?.shape()?);
    let (last, leading) = after.split_last()?;
    let inner = inner.fixed().filter(|&size| size > 0)?;
    ensure(*last == columns && weight.rank() == Some(2))?;
    ensure(Dim::product(before.strip_prefix(leading)?) == inner)?;
    ensure(inputs.bias.is_none_or(|bias| bias.rank().is_some_and(|rank| rank <= 1)))?;

    let mut patch = at.patch();
    let weight = if gemm.flag("transB") { patch.transpose(weight.id, &[1, 0]) } else { weight.id };
    let rows = patch.reshape(x.id, &[vec![0; leading.len()], vec![inner]].concat());
    let mut y = patch.node("MatMul", [rows, weight]).named_after(gemm).output();
    if let Some(bias) = inputs.ids().bias {
        y = patch.op("Add", [y, bias]);
    }
    patch.finish(y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn only_a_plain_gemm_is_unflattened() {
        check_passes(
            "simplify",
            "
            input x: f32[2,3,4]
            a = Reshape(x, i64[2]{6,4})
            g = Gemm(a, f32[4,5], f32[5]{1,2,3,4,5})
            y = Reshape(g, i64[3]{2,3,5})
            output y",
            expect![[r#"
                %0: f32[2,3,5] = MatMul(x, f32[4,5])
                y: f32[2,3,5] = Add(%0, f32[5]{1.0,2.0,3.0,4.0,5.0})
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[2,3,4]
            a = Reshape(x, i64[2]{6,4})
            g = Gemm<alpha=2.0>(a, f32[4,5], f32[5]{1,2,3,4,5})
            y = Reshape(g, i64[3]{2,3,5})
            output y",
        );
    }
}
