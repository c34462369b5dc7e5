//! Replaces the causal mask that old exports store as a constant, 1 MB for GPT-2, with a
//! comparison.

use onnxforge_ir::{DType, Tensor};

use crate::analysis::causal_mask::get_triangle_size;
use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};

const DROP_CAUSAL_MASK: RuleKind =
    Category::Change.kind("drop-causal-mask", "stored causal masks dropped");

pub(super) const RULES: &[Rule] =
    &[Rule::with_kind(DROP_CAUSAL_MASK, "Slice", &compute_causal_mask)];

/// A square of ones on and below the diagonal and zeros above is `row >= column`.
fn compute_causal_mask(at: &Site) -> Option<Patch> {
    let mask = at.input(0)?;
    let tensor =
        mask.constant().filter(|tensor| tensor.byte_len() > 4 * Tensor::MAX_INLINE_BYTES)?;
    ensure(mask.consumers().all(|consumer| consumer.is("Slice")))?;
    let side = get_triangle_size(tensor)?;

    let mut patch = at.patch();
    let [start, end, step] = [0, side, 1].map(|bound| patch.scalar(DType::I64, bound as f64));
    let columns = patch.node("Range", [start, end, step]).output();
    let rank = tensor.rank() as i64;
    let rows =
        patch.unsqueeze(columns, &(0..rank).filter(|&axis| axis != rank - 2).collect::<Vec<_>>());
    let is_seen = patch.op("GreaterOrEqual", [rows, columns]);
    let mut inputs = at.input_ids().to_vec();
    inputs[0] = Some(patch.cast(is_seen, tensor.dtype()));
    patch.node_like(at.node, inputs).replacing(at.node);
    Some(patch)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    /// A Slice of a mask with ones on and below the diagonal at `offset`.
    fn make_graph(offset: usize) -> String {
        let is_visible = |(row, column)| u8::from(column <= row + offset);
        let elements = itertools::join(itertools::iproduct!(0..64, 0..64).map(is_visible), ",");
        format!(
            "input end: i64[2]
            y = Slice(f32[64,64]{{{elements}}}, i64[2]{{0,0}}, end)
            output y"
        )
    }

    #[test]
    fn only_an_exact_triangle_is_computed() {
        check_passes(
            "simplify",
            &make_graph(0),
            expect![[r#"
            %0: i64[64] = Range(i64[]{0}, i64[]{64}, i64[]{1})
            %1: i64[64,1] = Unsqueeze(%0, i64[1]{1})
            %2: bool[64,64] = GreaterOrEqual(%1, %0)
            %3: f32[64,64] = Cast<to=1>(%2)
            y: f32[dim_1,dim_2] = Slice(%3, i64[2]{0,0}, end)
            output y
        "#]],
        );
        check_unchanged("simplify", &make_graph(1));
    }
}
