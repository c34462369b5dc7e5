//! The If operator.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily};
use crate::{Dim, Type};

pub(super) const OPERATORS: OperatorFamily = &[("If", Operator::new(infer_if))];

fn infer_if(cx: &mut Inference) -> Option<()> {
    let (then_scope, else_scope) =
        (cx.node().subgraph("then_branch")?, cx.node().subgraph("else_branch")?);
    let (then_type, else_type) =
        (cx.infer_subgraph(then_scope, Vec::new()), cx.infer_subgraph(else_scope, Vec::new()));
    let condition = cx.scalar(0).fixed();
    for (output, (then_type, else_type)) in then_type.into_iter().zip(else_type).enumerate() {
        let mut ty = match condition {
            Some(0) => else_type.clone(),
            Some(_) => then_type.clone(),
            None => then_type.join(&else_type),
        };
        // Each branch expresses a dimension through its own constraints; one form may hold in both.
        let shape = |ty: &Type| ty.as_tensor()?.shape.clone();
        if let (Type::Tensor(merged), Some(then_type), Some(else_type), None) =
            (&mut ty, shape(&then_type), shape(&else_type), condition)
        {
            for (dim, then_type, else_type) in
                itertools::izip!(merged.shape.iter_mut().flatten(), then_type, else_type)
            {
                *dim = match () {
                    _ if cx.is_equal_in_scope(else_scope, &else_type, &then_type) => then_type,
                    _ if cx.is_equal_in_scope(then_scope, &then_type, &else_type) => else_type,
                    _ => Dim::Unknown,
                };
            }
        }
        cx.set_type(output, ty);
    }
    Some(())
}
