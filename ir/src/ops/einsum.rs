//! Einsum.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::{Dim, NodeRef, ValueRef};

pub(super) const OPERATORS: OperatorFamily = &[("Einsum", Operator::new(infer_einsum))];

/// The labels before and after a term's ellipsis, which may be absent.
fn split_labels(term: &str) -> (&[u8], &[u8]) {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    (before.as_bytes(), after.as_bytes())
}

/// The term of each input, and last that of the output, which the equation may leave implicit.
fn parse_terms(node: NodeRef) -> Option<Vec<String>> {
    let equation = node.text("equation")?.replace(' ', "");
    let explicit = equation.split_once("->").map(|(inputs, output)| (inputs, output.to_owned()));
    let (inputs, output) = explicit.unwrap_or_else(|| {
        let labels = equation.chars().filter(char::is_ascii_alphabetic).sorted();
        let used_once = labels.dedup_with_count().filter(|(count, _)| *count == 1);
        (&equation, "...".chars().chain(used_once.map(|(_, label)| label)).collect())
    });
    Some(inputs.split(',').map(str::to_owned).chain([output]).collect())
}

/// For each input of an Einsum, and last for its output, a label for each axis. The axes of an
/// ellipsis get labels below `b'A'`. `None` if a rank is unknown or contradicts the equation.
pub fn get_einsum_labels(node: NodeRef) -> Option<Vec<Vec<u8>>> {
    let terms = parse_terms(node).filter(|terms| terms.len() == node.input_ids().len() + 1)?;
    let expand = |(term, value): (&String, ValueRef)| {
        let (before, after) = split_labels(term);
        let count = u8::try_from(value.rank()?.checked_sub(before.len() + after.len())?).ok()?;
        let is_valid = before.iter().chain(after).all(u8::is_ascii_alphabetic)
            && (count == 0 || term.contains("..."));
        is_valid.then(|| [before, &(0..count).rev().collect_vec(), after].concat())
    };
    terms.iter().zip(node.inputs().chain(node.outputs())).map(expand).collect()
}

/// ONNX Runtime broadcasts a labelled axis too, so a shared label proves no equality.
fn infer_einsum(cx: &mut Inference) -> Option<()> {
    let mut terms = parse_terms(cx.node())?;
    let result = terms.pop()?;
    let (mut sizes, mut ellipsis_dims) = (BTreeMap::<u8, Dim>::new(), Vec::new());
    for (input, term) in terms.iter().enumerate() {
        let (before, after) = split_labels(term);
        let by_labels = || (!term.contains("...")).then(|| vec![Dim::Unknown; term.len()]);
        let shape = cx.shape(input).or_else(by_labels)?;
        let (leading, rest) = shape.split_at_checked(before.len())?;
        let (middle, trailing) = rest.split_at(rest.len().checked_sub(after.len())?);
        ellipsis_dims = cx.broadcast(&ellipsis_dims, middle);
        for (&label, dim) in before.iter().chain(after).zip(leading.iter().chain(trailing)) {
            let size = sizes.entry(label).or_insert(Dim::ONE);
            *size = cx.broadcast(std::slice::from_ref(size), std::slice::from_ref(dim)).pop()?;
        }
    }
    let (before, after) = split_labels(&result);
    if !result.contains("...") {
        ellipsis_dims.clear();
    }
    let dims = |labels: &[u8]| -> Option<Vec<Dim>> {
        labels.iter().map(|label| sizes.get(label).cloned()).collect()
    };
    cx.set_shape(0, [dims(before)?, ellipsis_dims, dims(after)?].concat())
}
