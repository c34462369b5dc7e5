//! Values in which a small rounding error becomes a large one downstream.

use onnxforge_ir::ops::OpTrait::*;
use onnxforge_ir::{DType, Graph, NodeRef, ValueId, ValueRef};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::numerics::MatrixSample;

/// An offset of this size keeps the argument of a Log or a divisor away from zero.
const SAFE_OFFSET: f64 = 0.1;

/// What a value reaches through elementwise arithmetic and data movement.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Sensitivity {
    /// A conversion to an integer, or a test for equality.
    pub discrete: bool,
    /// An ordering comparison with zero.
    pub zero_test: bool,
    /// A Log, a root or a divisor.
    pub singular: bool,
    /// The same, but only after an offset that keeps a non-negative value away from zero.
    pub offset_singular: bool,
    /// Sin or Cos, whose argument needs absolute precision.
    pub angle: bool,
}

impl Sensitivity {
    fn union(self, other: Self) -> Self {
        Self {
            discrete: self.discrete || other.discrete,
            zero_test: self.zero_test || other.zero_test,
            singular: self.singular || other.singular,
            offset_singular: self.offset_singular || other.offset_singular,
            angle: self.angle || other.angle,
        }
    }
}

/// The [`Sensitivity`] of each value of a graph, from one backward traversal.
pub(crate) struct Sensitivities(FxHashMap<ValueId, Sensitivity>);

impl Sensitivities {
    pub fn compute(graph: &Graph) -> Self {
        let mut this = Self(FxHashMap::default());
        for node in graph.get_recursive_order().into_iter().rev().map(|id| graph.node_ref(id)) {
            let outputs = node.outputs().map(|output| this.get(output.id));
            let downstream = outputs.fold(Sensitivity::default(), Sensitivity::union);
            for scope in node.subgraphs() {
                graph
                    .scope(scope)
                    .outputs
                    .iter()
                    .for_each(|output| this.add(output.value(), downstream));
            }
            for (index, input) in node.inputs().enumerate() {
                if input.dtype().is_float() {
                    let local = get_own_sensitivity(node, index);
                    this.add(input.id, local.union(propagate(node, index, downstream)));
                }
            }
        }
        this
    }

    pub fn get(&self, value: ValueId) -> Sensitivity {
        self.0.get(&value).copied().unwrap_or_default()
    }

    fn add(&mut self, value: ValueId, sensitivity: Sensitivity) {
        if sensitivity != Sensitivity::default() {
            self.0.insert(value, self.get(value).union(sensitivity));
        }
    }
}

fn get_own_sensitivity(node: NodeRef, index: usize) -> Sensitivity {
    let mut local = Sensitivity::default();
    let get_scalar = |index| node.input(index).and_then(ValueRef::scalar);
    match node.op() {
        "Cast" => {
            local.discrete = node.output(0).is_some_and(|y| y.dtype().integer_range().is_some())
        }
        "Equal" | "Sign" | "Floor" | "Ceil" | "Round" | "Mod" | "NonZero" | "OneHot" => {
            local.discrete = true
        }
        "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => {
            local.zero_test = get_scalar(usize::from(index == 0)).is_some_and(|x| x.abs() < 1e-3)
        }
        "Log" | "Sqrt" | "Reciprocal" | "ReduceLogSum" | "Acosh" => local.singular = true,
        "Div" => local.singular = index == 1,
        "Pow" => {
            local.singular = get_scalar(1).is_none_or(|power| power < 0.0 || power.fract() != 0.0)
        }
        "Sin" | "Cos" => local.angle = true,
        _ => {}
    }
    local
}

/// The part of its outputs' sensitivity that `node` passes to input `index`.
fn propagate(node: NodeRef, index: usize, mut downstream: Sensitivity) -> Sensitivity {
    if downstream == Sensitivity::default() {
        return downstream;
    }
    let is_offset = |input: ValueRef| input.scalar().is_some_and(|offset| offset >= SAFE_OFFSET);
    match node.op() {
        "Add" | "Max" if node.inputs().any(is_offset) => {
            downstream.offset_singular |= std::mem::take(&mut downstream.singular)
        }
        "Sub" | "Mul" | "Div" | "Pow" | "Sqrt" | "Neg" | "Abs" | "Relu" => {}
        "Cast" if node.output(0).is_some_and(|y| y.dtype() != DType::String) => {}
        // Rounding errors average out in the statistics of a norm, but a zero must stay exact.
        op if op.starts_with("Reduce") && !is_short_reduction(node) => {
            (downstream.singular, downstream.offset_singular) = (false, false)
        }
        op if op.starts_with("Reduce") => {}
        // A filterbank passes on the relative error of each of its inputs.
        "MatMul" if node.input(1 - index.min(1)).is_some_and(is_nonnegative_matrix) => {}
        _ if [DataMovement, Selection, Sum].into_iter().any(|class| node.has_trait(class)) => {}
        _ => return Sensitivity::default(),
    }
    downstream
}

/// As over the real and imaginary parts of a spectrum.
fn is_short_reduction(reduce: NodeRef) -> bool {
    const MAX_TERMS: i64 = 4;
    let get_count = || {
        let (axes, shape) = (onnxforge_ir::ops::reduced_axes(reduce)?, reduce.input(0)?.shape()?);
        let sizes = shape.iter().zip(axes).filter(|(_, is_reduced)| *is_reduced);
        onnxforge_ir::Dim::product(sizes.map(|(size, _)| size)).fixed()
    };
    get_count().is_some_and(|count| count <= MAX_TERMS)
}

fn is_nonnegative_matrix(value: ValueRef) -> bool {
    let matrix = value.constant().and_then(|tensor| tensor.matrix());
    matrix.is_some_and(|matrix| MatrixSample::read(&matrix).is_nonnegative())
}

/// The values whose elements determine the shape of some tensor.
pub(crate) fn find_shape_determining_values(graph: &Graph) -> FxHashSet<ValueId> {
    let shape_operands = graph.nodes().flat_map(|node| {
        let indices = match node.op() {
            "Range" | "ConstantOfShape" | "NonZero" | "Loop" => 0..3,
            "Reshape" | "Expand" | "Tile" | "Slice" | "Split" | "SplitToSequence" | "Pad"
            | "Resize" | "Compress" | "TopK" => 1..4,
            _ => 0..0,
        };
        let is_size = move |&index: &usize| !(node.is("Loop") || node.is("Pad")) || index < 2;
        indices.filter(is_size).filter_map(move |index| node.input_id(index))
    });
    let (mut pending, mut found) = (shape_operands.collect::<Vec<_>>(), FxHashSet::default());
    while let Some(value) = pending.pop() {
        let producer = graph.value_ref(value).producer().filter(|node| !node.has_trait(ShapeQuery));
        if found.insert(value) {
            producer.inspect(|node| graph.for_each_read(node.id, &mut |input| pending.push(input)));
        }
    }
    found
}
