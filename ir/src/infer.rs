//! The driver of type, shape and value inference. The rule for each operator is in [`crate::ops`].

use crate::dim::Term;
use crate::graph::Source;
use crate::ops::{self, Evaluation, Inference};
use crate::{
    DType, Dim, Graph, NodeId, ScopeId, Sizes, SymbolicValue, Tensor, TensorType, Type, ValueId,
};

/// A constraint from a later node can simplify an earlier one, so inference repeats up to this
/// often.
const MAX_ROUNDS: usize = 4;
/// Results of up to this many elements are evaluated during inference, since shapes may depend on
/// them.
const MAX_EAGER_ELEMENTS: usize = 1024;

impl Graph {
    /// Discards all symbols and constraints, and infers every type again.
    pub fn infer_from_scratch(&mut self) {
        (self.sizes, self.inferred_revision) = (Sizes::default(), None);
        self.infer();
    }

    /// Updates every type. Constraints on dimensions are kept: they hold for every input that the
    /// source model accepts, even after a rewrite has removed the node that proved them.
    pub fn infer(&mut self) {
        if self.inferred_revision == Some(self.revision()) {
            return;
        }
        let input_type = |&id: &ValueId| {
            let input = self.value(id);
            match (input.declared.as_ref().map(|info| info.declared_type()), &input.source) {
                (Some(declared), _) if declared.is_complete() => declared,
                (_, Source::Input { default: Some(tensor) }) => Type::tensor(tensor.dtype(), None),
                _ => Type::Unknown,
            }
        };
        let inputs: Vec<Type> = self.scope(ScopeId::MAIN).inputs.iter().map(input_type).collect();
        let order = self.order(ScopeId::MAIN);
        for _ in 0..MAX_ROUNDS {
            let constraint_count = self.sizes.constraint_count;
            self.infer_scope(ScopeId::MAIN, &order, inputs.clone());
            if self.sizes.constraint_count == constraint_count {
                break;
            }
        }
        self.inferred_revision = Some(self.revision());
    }

    /// Lets inference assume that `values` have elements, until [`Graph::infer_from_scratch`].
    ///
    /// Inference then takes dimensions to be equal that only an empty tensor allows to differ. A
    /// rewritten model may refuse an input on which one of `values` is empty and they do differ.
    pub fn assume_nonempty(&mut self, values: &[ValueId]) {
        for &value in values {
            let scope = self.value(value).scope;
            for dim in self.value_ref(value).shape().unwrap_or_default() {
                self.sizes.record_nonzero(scope, &dim);
            }
            self.sizes.resolve_equal_counts(scope);
            self.inferred_revision = None;
        }
    }

    fn infer_scope(&mut self, scope: ScopeId, order: &[NodeId], inputs: Vec<Type>) {
        let mut types = inputs.into_iter();
        for input in self.scope(scope).inputs.clone() {
            let mut ty = types.next().unwrap_or_default();
            if scope != ScopeId::MAIN && !ty.is_complete() {
                ty = self.complete_type(input, ty);
            }
            self.assign_type(input, ty);
        }
        order.iter().for_each(|&node| self.infer_node(node));
    }

    /// Infers the outputs of node `id` from the current types of its inputs.
    pub fn infer_node(&mut self, id: NodeId) {
        let operator = ops::lookup(self.node(id).op());
        let mut inference = Inference::new(self, id, |graph, scope, inputs| {
            graph.infer_scope(scope, &graph.order(scope), inputs)
        });
        match operator {
            Some(operator) => drop((operator.infer)(&mut inference)),
            None => inference.clear_output_types(),
        }
        for (index, mut ty) in inference.finish().into_iter().enumerate() {
            if let Some(output) = self.node(id).output_id(index) {
                if !ty.is_complete() {
                    ty = self.complete_type(output, ty);
                }
                self.assign_type(output, ty);
            }
        }
        let node = self.node_ref(id);
        if operator.is_some() && node.outputs().any(|output| output.constant().is_none()) {
            for (index, tensor) in
                Evaluation::run(node, MAX_EAGER_ELEMENTS).into_iter().flatten().enumerate()
            {
                if let Some(output) = self.node(id).output_id(index) {
                    self.value_mut(output).ty = Type::from_constant(&tensor);
                }
            }
        }
    }

    /// Completes `partial` with the element type that the file declares or the consumers imply. A
    /// declared shape is ignored: the runtime does not enforce it, so it may be stale.
    fn complete_type(&self, id: ValueId, partial: Type) -> Type {
        let value = self.value_ref(id);
        let returned = value.uses().iter().filter_map(|consumer| match *consumer {
            crate::graph::Use::Output(scope, slot) => {
                Some(&self.scope(scope).outputs[slot as usize].declared)
            }
            crate::graph::Use::Input(..) => None,
        });
        let declared = value.declared.as_deref().into_iter().chain(returned);
        let implied = || {
            let dtype =
                value.consumers().find_map(|consumer| ops::find_implied_dtype(consumer, id))?;
            Some(Type::tensor(dtype, None))
        };
        match (
            declared.map(|info| info.declared_type()).find(Type::is_complete).or_else(implied),
            partial,
        ) {
            (Some(Type::Tensor(found)), Type::Tensor(partial)) => {
                Type::tensor(found.dtype, partial.shape)
            }
            (Some(found), _) => found.without_shape(),
            (None, partial) => partial,
        }
    }

    /// Stores `ty` for value `id`, with a new symbol for each unknown dimension. Contents whose
    /// elements are all fixed become a constant.
    fn assign_type(&mut self, id: ValueId, mut ty: Type) {
        let scope = self.value(id).scope;
        if let Type::Tensor(tensor) = &mut ty {
            tensor.shape.take_if(|shape| shape.len() > crate::limits::RANK);
            for (axis, dim) in tensor.shape.iter_mut().flatten().enumerate() {
                if dim.is_unknown() || dim.fixed().is_some_and(|size| size < 0) {
                    *dim = self.sizes.axis(id, axis);
                }
                *dim = self.sizes.resolve(scope, dim);
                if scope == ScopeId::MAIN {
                    self.sizes.record_length(dim);
                }
            }
            tensor.value = match std::mem::take(&mut tensor.value) {
                SymbolicValue::Elements(mut sizes) => {
                    for size in &mut sizes {
                        *size = apply_overflow(&mut self.sizes, tensor.dtype, size);
                    }
                    make_symbolic_value(tensor, sizes).unwrap_or_default()
                }
                other => other,
            };
        }
        self.value_mut(id).ty = ty;
    }
}

/// The value that an element of type `dtype` holds for the mathematical result `element`.
fn apply_overflow(sizes: &mut Sizes, dtype: DType, element: &Dim) -> Dim {
    // With smaller coefficients, an int64 does not overflow for a tensor that fits in memory.
    let may_overflow = |term: &Term| {
        term.coefficient.unsigned_abs() >= if term.symbols.is_empty() { 1 << 62 } else { 1 << 31 }
    };
    match (dtype, element) {
        (DType::I32, _) => sizes.wrap_to_i32(element),
        (DType::I64, Dim::Sum(terms)) if terms.iter().any(may_overflow) => Dim::Unknown,
        _ => element.clone(),
    }
}

fn make_symbolic_value(tensor: &TensorType, sizes: Vec<Dim>) -> Option<SymbolicValue> {
    let dims = tensor.fixed_shape()?;
    Tensor::size_of(tensor.dtype, &dims)?;
    let (low, high) = tensor.dtype.integer_range()?;
    if dims.iter().product::<usize>() != sizes.len() || sizes.len() > SymbolicValue::MAX_ELEMENTS {
        return None;
    }
    match sizes.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() {
        Some(ints) if ints.iter().any(|&int| !(low..=high).contains(&int.into())) => None,
        Some(ints) => Tensor::from_scalar_values(
            tensor.dtype,
            &dims,
            &crate::tensor::ScalarValues::Ints(ints),
        )
        .map(SymbolicValue::Tensor),
        // Overflow is modeled for these types only.
        None => matches!(tensor.dtype, DType::Bool | DType::I32 | DType::I64)
            .then_some(SymbolicValue::Elements(sizes)),
    }
}
