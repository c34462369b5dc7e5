//! The state that an operator's inference rule reads and writes.

use smallvec::SmallVec;

use crate::dim::Definition;
use crate::{
    DType, Dim, Graph, NodeId, NodeRef, ScopeId, Sizes, SymbolicValue, Tensor, TensorType, Type,
    ValueId,
};

/// Infers a subgraph from the types of its inputs. The driver passes it in, so that rules do not
/// depend on the driver.
type InferSubgraph = fn(&mut Graph, ScopeId, Vec<Type>);

/// A rule sets what it can infer about each output, and may return early with `?`. Outputs start as
/// tensors with the element type of input 0 and an unknown rank. Each `Dim::Unknown` in a shape
/// becomes a new symbol.
pub(crate) struct Inference<'g> {
    graph: &'g mut Graph,
    id: NodeId,
    scope: ScopeId,
    outputs: SmallVec<Type, 1>,
    run_subgraph_inference: InferSubgraph,
    inferred_subgraphs: Vec<ScopeId>,
}

impl<'g> Inference<'g> {
    pub fn new(graph: &'g mut Graph, id: NodeId, run_subgraph_inference: InferSubgraph) -> Self {
        let node = graph.node_ref(id);
        let dtype = node.input(0).map(|input| input.dtype()).unwrap_or_default();
        let outputs = smallvec::from_elem(Type::tensor(dtype, None), node.output_ids().len());
        Self {
            scope: node.scope(),
            graph,
            id,
            outputs,
            run_subgraph_inference,
            inferred_subgraphs: Vec::new(),
        }
    }

    /// Returns the output types. A subgraph that the rule did not infer is inferred from its
    /// declared inputs, so that no value keeps symbols from an earlier inference.
    pub fn finish(mut self) -> SmallVec<Type, 1> {
        let inferred = std::mem::take(&mut self.inferred_subgraphs);
        for scope in self.node().subgraphs().collect::<Vec<_>>() {
            if !inferred.contains(&scope) {
                self.infer_subgraph(scope, self.declared_inputs(scope));
            }
        }
        self.outputs
    }

    pub fn clear_output_types(&mut self) {
        self.outputs.fill(Type::Unknown);
    }

    pub fn declared_inputs(&self, scope: ScopeId) -> Vec<Type> {
        let inputs = self.graph.scope(scope).inputs.iter().map(|&id| self.graph.value(id));
        let declared = inputs.map(|input| input.declared.as_ref().map(|info| info.declared_type()));
        declared.map(Option::unwrap_or_default).collect()
    }

    /// The node, for its attributes and operands.
    pub fn node(&self) -> NodeRef<'_> {
        self.graph.node_ref(self.id)
    }

    pub fn opset(&self) -> i64 {
        self.graph.opset()
    }

    pub fn input_count(&self) -> usize {
        self.node().input_ids().len()
    }

    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    pub fn has_input(&self, index: usize) -> bool {
        self.node().input_id(index).is_some()
    }

    /// The type of input `index`, without its contents.
    pub fn ty(&self, index: usize) -> Type {
        let resolve = &mut |dim: &Dim| self.graph.sizes.resolve(self.scope, dim);
        self.node().input(index).map(|input| input.ty.map_dims(resolve)).unwrap_or_default()
    }

    pub fn dtype(&self, index: usize) -> DType {
        self.node().input(index).map(|input| input.dtype()).unwrap_or_default()
    }

    /// The element type in `attribute`, unless it is absent or 0.
    pub fn dtype_attribute(&self, attribute: &str) -> Option<DType> {
        self.node().int(attribute).filter(|&code| code != 0).map(DType::from_code)
    }

    /// The dimensions in the integer list `attribute`.
    pub fn dims_attribute(&self, attribute: &str) -> Option<Vec<Dim>> {
        Some(self.node().ints(attribute)?.iter().map(|&size| size.into()).collect())
    }

    pub fn rank(&self, index: usize) -> Option<usize> {
        self.node().input(index)?.rank()
    }

    pub fn shape(&self, index: usize) -> Option<Vec<Dim>> {
        self.node().input(index)?.shape()
    }

    /// The shape of an input whose rank the operator requires; all unknown if it was not inferred.
    pub fn dims<const RANK: usize>(&self, index: usize) -> [Dim; RANK] {
        let dims = self.node().input(index).and_then(|input| input.dims());
        dims.unwrap_or([const { Dim::Unknown }; RANK])
    }

    /// One dimension of an input, or unknown; a negative axis counts from the end.
    pub fn dim(&self, index: usize, axis: i64) -> Dim {
        self.node().input(index).and_then(|input| input.dim(axis)).unwrap_or(Dim::Unknown)
    }

    pub fn contents(&self, index: usize) -> Option<Vec<Dim>> {
        self.node().input(index)?.contents()
    }

    /// The elements of a short integer vector; all unknown if only its length is known.
    pub fn elements(&self, index: usize) -> Option<Vec<Dim>> {
        self.contents(index).or_else(|| {
            let length = usize::try_from(Dim::product(&self.shape(index)?).fixed()?).ok()?;
            (length <= SymbolicValue::MAX_ELEMENTS).then(|| vec![Dim::Unknown; length])
        })
    }

    /// The only element of an integer input, or unknown.
    pub fn scalar(&self, index: usize) -> Dim {
        let only = self.contents(index).and_then(|contents| <[Dim; 1]>::try_from(contents).ok());
        only.map_or(Dim::Unknown, |[size]| size)
    }

    pub fn constant(&self, index: usize) -> Option<&Tensor> {
        self.node().input(index)?.constant()
    }

    /// Setting an output that the node does not have does nothing.
    pub fn set_type(&mut self, index: usize, ty: Type) {
        if let Some(output) = self.outputs.get_mut(index) {
            *output = ty;
        }
    }

    fn update(&mut self, index: usize, update: impl FnOnce(&mut TensorType)) {
        if let Some(Type::Tensor(tensor)) = self.outputs.get_mut(index) {
            update(tensor);
        }
    }

    pub fn set_dtype(&mut self, index: usize, dtype: DType) {
        self.update(index, |tensor| tensor.dtype = dtype);
    }

    /// Always returns `Some`, so that a rule can end with this call.
    pub fn set_shape(&mut self, index: usize, shape: impl Into<Vec<Dim>>) -> Option<()> {
        self.update(index, |tensor| tensor.shape = Some(shape.into()));
        Some(())
    }

    pub fn set_tensor(
        &mut self,
        index: usize,
        dtype: DType,
        shape: impl Into<Vec<Dim>>,
    ) -> Option<()> {
        self.set_dtype(index, dtype);
        self.set_shape(index, shape)
    }

    /// A new symbol for an unknown dimension that several outputs share. `axis` is its axis in
    /// output 0, or at least the maximum rank if output 0 does not have it.
    pub fn make_shared_dim(&mut self, axis: usize) -> Dim {
        let first = self.node().output_id(0);
        first.map_or(Dim::Unknown, |first| self.graph.sizes.axis(first, axis))
    }

    pub fn set_rank(&mut self, index: usize, rank: usize) -> Option<()> {
        (rank <= crate::limits::RANK).then(|| self.set_shape(index, vec![Dim::Unknown; rank]))?
    }

    /// Kept only if the output is a small integer or boolean tensor of a fixed shape.
    pub fn set_contents(&mut self, index: usize, contents: Vec<Dim>) -> Option<()> {
        self.update(index, |tensor| tensor.value = SymbolicValue::Elements(contents));
        Some(())
    }

    pub fn sizes(&mut self) -> &mut Sizes {
        &mut self.graph.sizes
    }

    /// Simplifies `dim` with the constraints of the node's scope.
    pub fn resolve(&self, dim: &Dim) -> Dim {
        self.graph.sizes.resolve(self.scope, dim)
    }

    /// True if `a >= b` is proven.
    pub fn at_least(&self, a: &Dim, b: &Dim) -> bool {
        self.graph.sizes.at_least(a, b)
    }

    /// True if the axis length `dim` is proven not to be 0.
    pub fn is_nonzero(&self, dim: &Dim) -> bool {
        self.graph.sizes.is_nonzero(self.scope, dim)
    }

    /// Records that the node fails unless `a == b`, and returns the simpler of the two.
    pub fn equate(&mut self, a: &Dim, b: &Dim) -> Dim {
        self.graph.sizes.equate(self.scope, a, b)
    }

    pub fn equate_counts(&mut self, a: &Dim, b: &Dim) {
        self.graph.sizes.equate_counts(self.scope, a, b);
    }

    pub fn broadcast(&mut self, a: &[Dim], b: &[Dim]) -> Vec<Dim> {
        let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
        let (leading, aligned) = long.split_at(long.len() - short.len());
        let pairs = short.iter().zip(aligned);
        let merged = pairs.map(|(a, b)| self.graph.sizes.broadcast(self.scope, a, b));
        leading.iter().cloned().chain(merged).collect()
    }

    /// Infers a subgraph from the types of its inputs, and returns those of its outputs.
    pub fn infer_subgraph(&mut self, scope: ScopeId, inputs: Vec<Type>) -> Vec<Type> {
        self.inferred_subgraphs.push(scope);
        self.graph.sizes.enter_scope(scope, self.scope);
        (self.run_subgraph_inference)(self.graph, scope, inputs);
        let outputs = self.graph.scope(scope).outputs.iter();
        outputs.map(|output| self.get_outer_type(scope, output.value())).collect()
    }

    /// The type of `value` as seen from outside `scope`. A dimension that is defined inside `scope`
    /// may differ between iterations, and becomes unknown.
    pub fn get_outer_type(&self, scope: ScopeId, value: ValueId) -> Type {
        self.graph.value(value).ty.map_dims(&mut |dim| {
            let dim = self.graph.sizes.resolve(scope, dim);
            if is_defined_outside(self.graph, scope, &dim, &mut 64) { dim } else { Dim::Unknown }
        })
    }

    /// True if `inner`, a size that a subgraph returned, equals `outer` whenever that subgraph runs.
    pub fn is_equal_in_scope(&self, scope: ScopeId, inner: &Dim, outer: &Dim) -> bool {
        !inner.is_unknown() && self.graph.sizes.resolve(scope, outer) == *inner
    }

    /// Discards the constraints of a subgraph that was inferred from speculative input types.
    pub fn clear_constraints(&mut self, scope: ScopeId) {
        self.graph.sizes.clear_scope(scope);
        for id in self.graph.order(scope) {
            for inner in self.graph.node(id).subgraphs().collect::<Vec<_>>() {
                self.clear_constraints(inner);
            }
        }
    }

    /// The number of subgraphs that enclose the node.
    pub fn depth(&self) -> usize {
        self.graph.enclosing(self.scope).count() - 1
    }
}

/// `budget` bounds the search, since definitions can share parts.
fn is_defined_outside(graph: &Graph, scope: ScopeId, dim: &Dim, budget: &mut usize) -> bool {
    use Definition::*;
    dim.symbols().all(|symbol| {
        *budget = budget.saturating_sub(1);
        *budget > 0
            && match graph.sizes.definition(symbol) {
                Axis(value, _) => graph.enclosing(graph.value(*value).scope).all(|s| s != scope),
                Quotient(a, b) | FloorDiv(a, b) | Min(a, b) | Max(a, b) => {
                    is_defined_outside(graph, scope, a, budget)
                        && is_defined_outside(graph, scope, b, budget)
                }
                WrappedI32(unwrapped) => is_defined_outside(graph, scope, unwrapped, budget),
                Broadcast(operands) => {
                    operands.iter().all(|m| is_defined_outside(graph, scope, m, budget))
                }
            }
    })
}
