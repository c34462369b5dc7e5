//! Reshape, Transpose, Reshape: how exporters transpose heads as one 3-D batch.

use onnxforge_ir::ops::OpTrait;
use onnxforge_ir::{Dim, ops};

use crate::diagnostics::SHORTEN_CHAIN;
use crate::rewrite::{Patch, Rule, Site, ensure, get_constant_target};

pub(super) const RULES: &[Rule] =
    &[Rule::with_kind(SHORTEN_CHAIN, "Reshape Unsqueeze", &move_split_before_transpose)];

/// Reshape(Transpose(Reshape(x))) = Transpose(Reshape(x)), if the last Reshape only splits axes.
fn move_split_before_transpose(at: &Site) -> Option<Patch> {
    let transpose = at.input(0)?.get_producer_if("Transpose")?;
    let x =
        transpose.input(0)?.producer().filter(|node| node.has_trait(OpTrait::Reshape))?.input(0)?;
    let (shape, merged) = (at.output(0)?.shape()?, transpose.output(0)?.shape()?);
    // For each axis of the Transpose's input, the axes of the result that it becomes.
    let (mut groups, mut axes) = (vec![Vec::new(); merged.len()], 0..shape.len());
    for (index, (from, size)) in ops::permutation(transpose)?.into_iter().zip(&merged).enumerate() {
        let (group, mut product) = (groups.get_mut(from)?, Dim::ONE);
        while group.is_empty() || product != *size || index + 1 == merged.len() && !axes.is_empty()
        {
            group.push(axes.next()?);
            product = product * &shape[*group.last()?];
        }
    }
    let order = groups.concat();
    let split_shape: Vec<Dim> = order.iter().map(|&axis| shape[axis].clone()).collect();
    let mut patch = at.patch();
    let split = if x.shape().as_ref() == Some(&split_shape) {
        x.id
    } else {
        // A Transpose of higher rank is slower, so the rewrite must remove a node.
        transpose.output(0)?.get_single_consumer().filter(|_| at.is("Reshape"))?;
        match get_constant_target(x, &split_shape, None) {
            Some(target) => patch.reshape(x.id, &target),
            None => {
                let target = at.input(1)?;
                ensure(target.contents()? == shape)?;
                let inputs = [
                    target.id,
                    patch.ints(&order.iter().map(|&axis| axis as i64).collect::<Vec<_>>()),
                ];
                let target = patch.op("Gather", inputs);
                patch.reshape_to(x.id, &[target])
            }
        }
    };
    let perm = (0..shape.len())
        .filter_map(|axis| Some(order.iter().position(|&source_axis| source_axis == axis)? as i64));
    let y = patch.transpose(split, &perm.collect::<Vec<_>>());
    patch.finish(y)
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, check_unchanged, expect};

    #[test]
    fn only_a_split_moves_before_the_transpose() {
        check_passes(
            "simplify",
            "
            input x: f32[2,3,4,5]
            a = Reshape(x, i64[3]{6,4,5})
            t = Transpose<perm=[0,2,1]>(a)
            y = Reshape(t, i64[4]{2,3,5,4})
            output y",
            expect![[r#"
                y: f32[2,3,5,4] = Transpose<perm=[0,1,3,2]>(x)
                output y
            "#]],
        );
        check_unchanged(
            "simplify",
            "
            input x: f32[2,3,4,5]
            a = Reshape(x, i64[3]{6,4,5})
            t = Transpose<perm=[0,2,1]>(a)
            y = Reshape(t, i64[2]{6,20})
            output y",
        );
    }
}
