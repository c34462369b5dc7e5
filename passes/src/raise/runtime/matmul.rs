//! MatMul and Gemm operators with a fused transpose, scale or activation. Standard ones can be
//! quantized.

use onnxforge_ir::{DType, ValueId};

use super::{RAISE, add_optional, begin_patch};
use crate::ops::contrib::{self, is_plain_quantizer};
use crate::rewrite::{Patch, Rule, Site};

pub(super) const RULES: &[Rule] = &[
    Rule::with_kind(RAISE, contrib::FUSED_MATMUL, &raise_fused_matmul),
    Rule::with_kind(RAISE, contrib::FUSED_GEMM, &raise_fused_gemm),
    Rule::with_kind(RAISE, contrib::GEMM_FAST_GELU, &raise_gemm_fast_gelu),
    Rule::with_kind(RAISE, contrib::QUANTIZE_LINEAR, &raise_quantizer),
    Rule::with_kind(RAISE, contrib::DEQUANTIZE_LINEAR, &raise_quantizer),
];

/// The runtime's QuantizeLinear or DequantizeLinear = the standard one, between f32 and 8 bits.
fn raise_quantizer(at: &Site) -> Option<Patch> {
    let mut patch = begin_patch(at).filter(|_| is_plain_quantizer(at.node))?;
    patch.node_like(at.node, at.input_ids().to_vec()).renamed(at.op.name()).replacing(at.node);
    Some(patch)
}

/// FusedMatMul(a, b) = alpha · MatMul(a', b'), where each operand may be transposed.
fn raise_fused_matmul(at: &Site) -> Option<Patch> {
    let mut patch = begin_patch(at)?;
    let a = transpose_operand(at, &mut patch, 0, at.flag("transBatchA"), at.flag("transA"))?;
    let b = transpose_operand(at, &mut patch, 1, at.flag("transBatchB"), at.flag("transB"))?;
    let mut y = patch.node("MatMul", [a, b]).inherit_root_name().output();
    if let Some(alpha) = at.float("alpha").filter(|&alpha| alpha != 1.0) {
        let dtype = at.inputs().map(|input| input.dtype()).find(|&dtype| dtype != DType::Undefined);
        let alpha = dtype.and_then(|dtype| patch.scalar(dtype, alpha.into()));
        y = patch.op("Mul", [y, alpha.or_else(|| at.refuse("its element type is not known"))?]);
    }
    patch.finish(y)
}

/// First, axis 0 may move behind the batch axes; then, the last two axes may swap.
fn transpose_operand(
    at: &Site,
    patch: &mut Patch,
    input: usize,
    transposes_batch: bool,
    transposes_matrix: bool,
) -> Option<ValueId> {
    let x = at.input(input)?;
    let rank = match x.rank() {
        _ if !transposes_batch && !transposes_matrix => return Some(x.id),
        Some(0..3) if transposes_batch => {
            return at.refuse("it transposes a batch that is not there");
        }
        Some(0 | 1) => return Some(x.id),
        Some(rank) => rank,
        None => return at.refuse("the rank of a transposed input is not known"),
    };
    let mut perm: Vec<i64> = (0..rank as i64).collect();
    if transposes_batch {
        perm[..rank - 1].rotate_left(1);
    }
    if transposes_matrix {
        perm.swap(rank - 2, rank - 1);
    }
    Some(patch.transpose(x.id, &perm))
}

/// FusedGemm(a, b, c) = activation(Gemm(a, b, c)), where the activation is a standard operator.
fn raise_fused_gemm(at: &Site) -> Option<Patch> {
    let (mut patch, activation) = (begin_patch(at)?, at.text("activation")?);
    let parameters: &[&str] = match activation {
        "Relu" | "Sigmoid" | "Softplus" | "Softsign" | "Tanh" => &[],
        "Elu" | "LeakyRelu" | "ThresholdedRelu" => &["alpha"],
        "HardSigmoid" => &["alpha", "beta"],
        "Selu" => &["alpha", "gamma"],
        _ => return at.refuse("its activation is not a standard operator"),
    };
    let gemm =
        patch.node_like(at.node, at.input_ids().to_vec()).renamed("Gemm").inherit_root_name();
    let names = at.attributes.iter().map(|attribute| attribute.name.as_str());
    let activation_attributes = names.filter(|name| name.starts_with("activation"));
    let linear_output = activation_attributes.fold(gemm, |gemm, name| gemm.without(name)).output();
    let y = parameters.iter().fold(patch.node(activation, [linear_output]), |node, name| {
        node.with_some(name, at.float(&format!("activation_{name}")))
    });
    let y = y.output();
    patch.finish(y)
}

/// GemmFastGelu(x, w, b) = FastGelu(MatMul(x, w) + b).
fn raise_gemm_fast_gelu(at: &Site) -> Option<Patch> {
    let mut patch = begin_patch(at)?;
    let linear_output =
        patch.node("MatMul", [at.input_id(0)?, at.input_id(1)?]).inherit_root_name().output();
    let sum = add_optional(&mut patch, linear_output, at.input_id(2));
    let y = patch.node("Gelu", [sum]).with("approximate", "tanh").output();
    patch.finish(y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_raised, expect};

    #[test]
    fn fused_matmul_needs_the_rank_of_a_transposed_input() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            y = com.microsoft::FusedMatMul<transB=1, alpha=0.5>(x, x)
            output y",
            expect![[r#"
                %0: f32[4,B] = Transpose<perm=[1,0]>(x)
                %1: f32[B,B] = MatMul(x, %0)
                y: f32[B,B] = Mul(%1, f32[]{0.5})
                output y
            "#]],
        );
        check_raised(
            None,
            "
            input x: f32
            y = com.microsoft::FusedMatMul<transB=1>(x, x)
            output y",
            expect![[r#"
                y: f32 = com.microsoft::FusedMatMul<transB=1>(x, x)
                output y
                skipped raise: the rank of a transposed input is not known
            "#]],
        );
    }

    #[test]
    fn fused_gemm_needs_a_standard_activation() {
        check_raised(
            None,
            r#"
            input x: f32[B,4]
            y = com.microsoft::FusedGemm<activation="Relu">(x, f32[4,4])
            output y"#,
            expect![[r#"
                %0: f32[B,4] = Gemm(x, f32[4,4])
                y: f32[B,4] = Relu(%0)
                output y
            "#]],
        );
        check_raised(
            None,
            r#"
            input x: f32[B,4]
            y = com.microsoft::FusedGemm<activation="ScaledTanh">(x, f32[4,4])
            output y"#,
            expect![[r#"
                y: f32[B,4] = com.microsoft::FusedGemm<activation="ScaledTanh">(x, f32[4,4])
                output y
                skipped raise: its activation is not a standard operator
            "#]],
        );
    }

    #[test]
    fn gemm_fast_gelu_is_expanded() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            y = com.microsoft::GemmFastGelu(x, f32[4,4], f32[4]{1,2,3,4})
            output y",
            expect![[r#"
                %0: f32[B,4] = MatMul(x, f32[4,4])
                %1: f32[B,4] = Add(%0, f32[4]{1.0,2.0,3.0,4.0})
                y: f32[B,4] = Gelu<approximate="tanh">(%1)
                output y
            "#]],
        );
    }

    #[test]
    fn only_8_bit_quantize_linear_is_raised() {
        check_raised(
            None,
            "
            input x: f32[B,4]
            a = com.microsoft::QuantizeLinear(x, f32[]{1}, u8[]{0})
            b = com.microsoft::QuantizeLinear(x, f32[]{1}, u16[]{0})
            output a, b",
            expect![[r#"
                a: u8[B,4] = QuantizeLinear(x, f32[]{1.0}, u8[]{0})
                b: u16[B,4] = com.microsoft::QuantizeLinear(x, f32[]{1.0}, u16[]{0})
                output a, b
            "#]],
        );
    }
}
