//! Canonicalizes an Einsum of two operands to a MatMul.

use itertools::Itertools;
use onnxforge_ir::{DType, Dim, ValueId, ValueRef, ops};

use crate::analysis::constants::find_viewed_constant;
use crate::diagnostics::{Category, RuleKind};
use crate::rewrite::{Patch, Rule, Site, ensure};

const KIND: RuleKind = Category::Change.kind("einsum-to-matmul", "Einsums written as MatMul");

pub(super) const RULES: &[Rule] = &[Rule::with_kind(KIND, "Einsum", &convert_einsum)];

#[derive(Clone, Copy)]
struct Operand<'a> {
    value: ValueRef<'a>,
    labels: &'a [u8],
}

impl Operand<'_> {
    fn get_dim(&self, label: u8) -> Option<Dim> {
        self.value.dim(self.labels.iter().position(|&own| own == label)? as i64)
    }

    fn get_fixed_dims(&self, labels: &[u8]) -> Option<Vec<i64>> {
        labels.iter().map(|&label| self.get_dim(label)?.fixed().filter(|&size| size > 0)).collect()
    }

    /// Makes one axis of each of `groups`, which are the labels of the axes of `x` from `start` on.
    fn merge_axes(
        &self,
        patch: &mut Patch,
        x: ValueId,
        start: usize,
        groups: &[&[u8]],
    ) -> Option<ValueId> {
        if groups.iter().all(|group| group.len() == 1) {
            return Some(x);
        }
        let get_size =
            |group: &&[u8]| self.get_fixed_dims(group)?.into_iter().try_fold(1, i64::checked_mul);
        let sizes: Vec<i64> = groups.iter().map(get_size).collect::<Option<_>>()?;
        Some(patch.reshape(x, &[vec![0; start], sizes].concat()))
    }
}

/// Einsum(a, b) = MatMul([rows…, batch…, row, inner], [batch…, inner, columns]), between Transposes
/// and Reshapes. Each label is in two of the three terms or more, and once in each. A constant
/// becomes the second operand.
fn convert_einsum(at: &Site) -> Option<Patch> {
    let terms = ops::get_einsum_labels(at.node)?;
    let [first, second, result] = &terms[..] else { return None };
    let is_shared = |label: &u8| terms.iter().filter(|term| term.contains(label)).count() > 1;
    ensure(terms.iter().all(|term| term.iter().all_unique() && term.iter().all(is_shared)))?;
    ensure(matches!(at.output(0)?.dtype(), DType::F32 | DType::F16 | DType::F64))?;
    let mut a = Operand { value: at.input(0)?, labels: first };
    let mut b = Operand { value: at.input(1)?, labels: second };
    let last_free = result.iter().rfind(|label| first.contains(label) != second.contains(label));
    let is_swapped = match [a, b].map(|operand| find_viewed_constant(operand.value).is_some()) {
        [left, right] if left != right => left,
        _ => last_free.is_some_and(|label| first.contains(label)),
    };
    if is_swapped {
        std::mem::swap(&mut a, &mut b);
    }
    let select = |from: &[u8], others: &[u8], is_in_others: bool| {
        from.iter().copied().filter(|label| others.contains(label) == is_in_others).collect_vec()
    };
    let (rows, columns) = (select(result, b.labels, false), select(b.labels, a.labels, false));
    let inner = select(b.labels, result, false);
    let batch = select(&select(result, a.labels, true), b.labels, true);
    ensure(!inner.is_empty())?;

    let mut patch = at.patch();
    let (outer_rows, row) = rows.split_at(rows.len().saturating_sub(1));
    let leading = [outer_rows, &batch, row].concat();
    let mut x = permute(&mut patch, a.value.id, a.labels, &[&leading[..], &inner].concat())?;
    // Unlike MatMul, Einsum broadcasts an inner axis of size 1.
    let is_equal = |&label: &u8| {
        a.get_dim(label).is_some_and(|size| !size.is_unknown() && Some(size) == b.get_dim(label))
    };
    if !inner.iter().all(is_equal) {
        let sizes = b.get_fixed_dims(&inner).filter(|sizes| !sizes.contains(&1))?;
        let target = patch.ints(&sizes);
        x = patch.expand(x, &[target]);
    }
    x = b.merge_axes(&mut patch, x, leading.len(), &[&inner])?;
    let added_row = if row.is_empty() { vec![leading.len() as i64] } else { vec![] };
    x = patch.unsqueeze(x, &added_row);

    let weight = build_second_operand(&mut patch, b, [&batch, &inner, &columns])?;
    let matmul = patch.node("MatMul", [x, weight]).named_after(at.node);
    let y = matmul.with_origin_value(find_viewed_constant(b.value)).output();
    let mut y = patch.squeeze(y, &added_row);
    if columns.len() != 1 {
        y = patch.reshape(y, &[vec![0; leading.len()], b.get_fixed_dims(&columns)?].concat());
    }
    let y = permute(&mut patch, y, &[leading, columns].concat(), result)?;
    patch.finish(y)
}

/// `b` as `[batch…, inner, columns]`. Where it can, it transposes a matrix, which folds lazily.
fn build_second_operand(
    patch: &mut Patch,
    b: Operand,
    [batch, inner, columns]: [&[u8]; 3],
) -> Option<ValueId> {
    if batch.is_empty() && b.labels == [columns, inner].concat() {
        let merged = b.merge_axes(patch, b.value.id, 0, &[columns, inner])?;
        return Some(patch.transpose(merged, &[1, 0]));
    }
    let permuted = permute(patch, b.value.id, b.labels, &[batch, inner, columns].concat())?;
    b.merge_axes(patch, permuted, batch.len(), &[inner, columns])
}

/// Transposes `x`, whose axes have the labels `from`, so that they have the labels `to`.
fn permute(patch: &mut Patch, x: ValueId, from: &[u8], to: &[u8]) -> Option<ValueId> {
    let find_axis = |label: &u8| Some(from.iter().position(|own| own == label)? as i64);
    let perm: Vec<i64> = to.iter().map(find_axis).collect::<Option<_>>()?;
    Some(if from == to { x } else { patch.transpose(x, &perm) })
}
