//! Rebuilds shape arithmetic from its symbolic values.
//!
//! Exporters recompute each dimension in every layer, from that layer's tensors. This pass computes
//! each dimension once, as a one-element vector, from the model's inputs where possible. That also
//! removes Shape nodes that consume intermediate values of a fusion pattern.

use itertools::Itertools;
use onnxforge_ir::dim::{Definition, Symbol, Term};
use onnxforge_ir::{
    DType, Dim, Graph, Model, Node, NodeRef, Result, ScopeId, Tensor, ValueId, ValueRef,
};
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::diagnostics::{Category, RuleKind};

const REBUILD_SIZE: RuleKind = Category::Routine.kind("rebuild-size", "sizes rebuilt");

pub(super) fn run(model: &mut Model, context: &mut Context) -> Result<()> {
    let graph = &mut model.graph;
    let computed = graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id));
    let computed = computed.filter(|node| {
        node.outputs().any(|output| get_symbolic_elements(output).is_some())
            || is_broadcast_helper(*node)
    });
    let mut existing = FxHashMap::default();
    for node in computed {
        node.output_id(0)
            .inspect(|&output| _ = existing.entry(NodeKey::from_node(node)).or_insert(output));
    }
    if existing.is_empty() {
        return Ok(());
    }
    let mut builder = Builder {
        graph,
        scope: ScopeId::MAIN,
        existing,
        sources: Default::default(),
        built: Default::default(),
        from_inputs: Default::default(),
        maybe_dead: Vec::new(),
        rebuilt_count: 0,
    };
    builder.visit(ScopeId::MAIN);
    context.record_changes(REBUILD_SIZE, builder.rebuilt_count);
    builder.graph.remove_dead_values(builder.maybe_dead);
    Ok(())
}

/// The contents of an int64 scalar or vector, if all are known and some vary.
fn get_symbolic_elements(value: ValueRef) -> Option<Vec<Dim>> {
    let is_candidate =
        value.dtype() == DType::I64 && value.rank()? <= 1 && value.constant().is_none();
    is_candidate.then(|| value.contents())?.filter(|sizes| !sizes.contains(&Dim::Unknown))
}

/// Whether `node` computes a vector whose only purpose is its length, the broadcast of several
/// dimensions.
fn is_broadcast_helper(node: NodeRef) -> bool {
    node.is("Expand")
        && node.output(0).is_some_and(|y| y.dtype() == DType::I64 && y.rank() == Some(1))
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Operand {
    Value(ValueId),
    Vector(Vec<i64>),
}

/// The identity of a shape arithmetic node, for finding an existing one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct NodeKey {
    scope: ScopeId,
    op: smol_str::SmolStr,
    operands: Vec<Operand>,
    attributes: Vec<(smol_str::SmolStr, Option<i64>)>,
}

impl NodeKey {
    fn from_node(node: NodeRef) -> Self {
        let operand = |input: ValueRef| match input
            .constant()
            .filter(|t| t.rank() == 1 && t.dtype() == DType::I64)
        {
            Some(_) if let Some(ints) = input.ints() => Operand::Vector(ints),
            _ => Operand::Value(input.id),
        };
        let attributes =
            node.attributes.iter().map(|a| (a.name.clone(), node.int(&a.name))).collect();
        Self {
            scope: node.scope(),
            op: node.op().into(),
            operands: node.inputs().map(operand).collect(),
            attributes,
        }
    }
}

/// The first value or operation from which a dimension is available.
#[derive(Clone)]
enum DimSource {
    Axis(ValueId, usize),
    Arithmetic(&'static str, Dim, Dim),
}

struct Builder<'g> {
    graph: &'g mut Graph,
    scope: ScopeId,
    existing: FxHashMap<NodeKey, ValueId>,
    sources: FxHashMap<(ScopeId, Dim), DimSource>,
    built: FxHashMap<(ScopeId, Dim), Option<Operand>>,
    from_inputs: FxHashMap<Symbol, bool>,
    maybe_dead: Vec<ValueId>,
    rebuilt_count: usize,
}

const MAX_DEPTH: usize = 48;

impl Builder<'_> {
    fn visit(&mut self, scope: ScopeId) {
        self.scope = scope;
        self.graph
            .scope(scope)
            .inputs
            .clone()
            .into_iter()
            .for_each(|input| self.record_axes(input));
        for id in self.graph.order(scope) {
            for inner in self.graph.node(id).subgraphs().collect::<Vec<_>>() {
                self.visit(inner);
                self.scope = scope;
            }
            for output in self.graph.node(id).output_ids().to_vec().into_iter().flatten() {
                self.record_axes(output);
                if let Some(sizes) = get_symbolic_elements(self.graph.value_ref(output)) {
                    self.record_arithmetic(self.graph.node_ref(id).id, &sizes);
                    self.rebuild(output, &sizes);
                }
            }
        }
    }

    fn find_source(&self, size: &Dim) -> Option<&DimSource> {
        self.graph.enclosing(self.scope).find_map(|scope| self.sources.get(&(scope, size.clone())))
    }

    fn record_source(&mut self, size: Dim, source: DimSource) {
        if size.fixed().is_none() && self.find_source(&size).is_none() {
            self.sources.insert((self.scope, size), source);
        }
    }

    fn record_axes(&mut self, id: ValueId) {
        for (axis, size) in self.graph.value_ref(id).shape().into_iter().flatten().enumerate() {
            // A sum of two dimensions is as cheap to compute as to read, and reading it from a
            // concatenated KV cache would keep attention from absorbing the Concat.
            let is_plain_sum = matches!(&size, Dim::Sum(terms) if terms.len() == 2
                && terms.iter().all(|term| term.symbols.is_empty() || (term.symbols.len(), term.coefficient) == (1, 1)));
            if !(is_plain_sum
                && size.symbols().all(|symbol| self.find_source(&Dim::Symbol(symbol)).is_some()))
            {
                self.record_source(size, DimSource::Axis(id, axis));
            }
        }
    }

    fn record_arithmetic(&mut self, id: onnxforge_ir::NodeId, sizes: &[Dim]) -> Option<()> {
        let node = self.graph.node_ref(id);
        let op =
            ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"].into_iter().find(|op| node.is(op))?;
        let get_scalar = |value: ValueRef| {
            value.contents()?.into_iter().exactly_one().ok().filter(|size| !size.is_unknown())
        };
        let (a, b) = node.operands().next().filter(|_| !node.flag("fmod") && sizes.len() == 1)?;
        self.record_source(
            sizes[0].clone(),
            DimSource::Arithmetic(op, get_scalar(a)?, get_scalar(b)?),
        );
        Some(())
    }

    fn rebuild(&mut self, id: ValueId, sizes: &[Dim]) -> Option<()> {
        let value = self.graph.value_ref(id);
        let is_shape_arithmetic = |consumer: NodeRef| {
            consumer.outputs().all(|output| get_symbolic_elements(output).is_some())
        };
        let (is_needed, is_scalar) = (
            value.is_graph_output() || !value.consumers().all(is_shape_arithmetic),
            value.rank() == Some(0),
        );
        let is_shape = value.get_producer_if("Shape").is_some() && sizes.len() > 1;
        if !is_needed || is_shape && !sizes.iter().all(|size| self.is_from_inputs(size, 0)) {
            return None;
        }
        let mut new = self.build_vector(sizes)?;
        if is_scalar {
            new = self.find_or_add_node("Squeeze", vec![new, Operand::Vector(vec![0])], &[]);
        }
        let Operand::Value(new) = new else { return None };
        if new != id {
            self.graph.replace_uses(id, new);
            self.maybe_dead.push(id);
            self.rebuilt_count += 1;
        }
        Some(())
    }

    fn build_vector(&mut self, sizes: &[Dim]) -> Option<Operand> {
        enum Part {
            Axes(ValueId, std::ops::Range<usize>),
            Built(Operand),
        }
        // ONNX Runtime replaces the only computed input of a Concat before a Reshape by -1, which fails
        // beside a 0 that copies an empty axis.
        if let Ok(size) = sizes.iter().filter(|size| **size != 0).exactly_one()
            && sizes.len() > 1
        {
            let selector = sizes.iter().map(|size| (*size != 0).into()).collect();
            let operands = vec![self.get_or_build_dim(size, 0)?, Operand::Vector(selector)];
            return Some(self.find_or_add_node("Mul", operands, &[]));
        }
        let mut parts = Vec::new();
        for size in sizes {
            let axis = self.find_source_axis(size);
            match (parts.last_mut(), size.fixed(), axis) {
                (Some(Part::Built(Operand::Vector(run))), Some(size), _) => run.push(size),
                (Some(Part::Axes(x, run)), _, Some((y, axis))) if (*x, run.end) == (y, axis) => {
                    run.end += 1
                }
                (_, _, Some((x, axis))) => parts.push(Part::Axes(x, axis..axis + 1)),
                _ => parts.push(Part::Built(self.get_or_build_dim(size, 0)?)),
            }
        }
        let operand = |part| match part {
            Part::Axes(x, axes) => self.build_shape(x, axes),
            Part::Built(operand) => operand,
        };
        let mut operands: Vec<Operand> = parts.into_iter().map(operand).collect();
        if operands.len() == 1 {
            operands.pop()
        } else {
            Some(self.find_or_add_node("Concat", operands, &[("axis", 0)]))
        }
    }

    /// Whether the size follows from the shapes of inputs by sums, products and broadcasting.
    fn is_from_inputs(&mut self, size: &Dim, depth: usize) -> bool {
        size.symbols().all(|symbol| {
            if let Some(&known) = self.from_inputs.get(&symbol) {
                return known;
            }
            let result = match self.graph.sizes().definition(symbol).clone() {
                Definition::Axis(value, _) => self.graph.value(value).is_input(),
                Definition::Broadcast(members) => {
                    depth < MAX_DEPTH
                        && members.iter().all(|member| self.is_from_inputs(member, depth + 1))
                }
                _ => false,
            };
            self.from_inputs.insert(symbol, result);
            result
        })
    }

    /// The axis to read `size` from, unless computing it from the inputs is preferable.
    fn find_source_axis(&mut self, size: &Dim) -> Option<(ValueId, usize)> {
        if let Dim::Symbol(symbol) = size
            && let Definition::Axis(value, axis) = *self.graph.sizes().definition(*symbol)
            && self.graph.value(value).is_input()
        {
            return Some((value, axis));
        }
        let DimSource::Axis(value, axis) = *self.find_source(size)? else { return None };
        (!self.is_from_inputs(size, 0)).then_some((value, axis))
    }

    fn build_shape(&mut self, x: ValueId, axes: std::ops::Range<usize>) -> Operand {
        self.find_or_add_node(
            "Shape",
            vec![Operand::Value(x)],
            &[("start", axes.start as i64), ("end", axes.end as i64)],
        )
    }

    fn get_or_build_dim(&mut self, size: &Dim, depth: usize) -> Option<Operand> {
        if let Some(fixed) = size.fixed() {
            return Some(Operand::Vector(vec![fixed]));
        }
        let key = (self.scope, size.clone());
        if let Some(built) = self.built.get(&key) {
            return built.clone();
        }
        // A placeholder, so that a cyclic definition fails.
        self.built.insert(key.clone(), None);
        let built = (depth < MAX_DEPTH).then(|| self.build_dim(size, depth + 1)).flatten();
        self.built.insert(key, built.clone());
        built
    }

    fn build_dim(&mut self, size: &Dim, depth: usize) -> Option<Operand> {
        if let Some((value, axis)) = self.find_source_axis(size) {
            return Some(self.build_shape(value, axis..axis + 1));
        }
        if let Some(DimSource::Arithmetic(op, a, b)) = self.find_source(size).cloned()
            && !self.is_from_inputs(size, 0)
        {
            return self.build_binary(op, &a, &b, depth);
        }
        match size {
            Dim::Symbol(symbol) => self.build_symbol(*symbol, depth),
            _ => {
                let (op, a, b) = split_last_operation(size)?;
                self.build_binary(op, &a, &b, depth)
            }
        }
    }

    fn build_symbol(&mut self, symbol: Symbol, depth: usize) -> Option<Operand> {
        match self.graph.sizes().definition(symbol).clone() {
            Definition::Min(a, b) => self.build_binary("Min", &a, &b, depth),
            Definition::Max(a, b) => self.build_binary("Max", &a, &b, depth),
            Definition::FloorDiv(a, b) if self.graph.sizes().at_least(&a, &Dim::ZERO) => {
                self.build_binary("Div", &a, &b, depth)
            }
            Definition::Broadcast(members) => {
                let mut broadcast = Operand::Vector(vec![0]);
                for member in members {
                    let member = self.get_or_build_dim(&member, depth)?;
                    broadcast = self.find_or_add_node("Expand", vec![broadcast, member], &[]);
                }
                let Operand::Value(broadcast) = broadcast else { return None };
                Some(self.build_shape(broadcast, 0..1))
            }
            _ => None,
        }
    }

    fn build_binary(&mut self, op: &str, a: &Dim, b: &Dim, depth: usize) -> Option<Operand> {
        let operands = vec![self.get_or_build_dim(a, depth)?, self.get_or_build_dim(b, depth)?];
        Some(self.find_or_add_node(op, operands, &[]))
    }

    /// Finds the node, here or in an enclosing graph, or else adds it.
    fn find_or_add_node(
        &mut self,
        op: &str,
        operands: Vec<Operand>,
        attributes: &[(&str, i64)],
    ) -> Operand {
        let listed = attributes.iter().map(|&(name, value)| (name.into(), Some(value))).collect();
        let mut key = NodeKey { scope: self.scope, op: op.into(), operands, attributes: listed };
        for scope in self.graph.enclosing(self.scope).collect::<Vec<_>>().into_iter().rev() {
            key.scope = scope;
            if let Some(&found) = self.existing.get(&key) {
                return Operand::Value(found);
            }
        }
        let inputs = key.operands.iter().map(|operand| match operand {
            Operand::Value(id) => Some(*id),
            Operand::Vector(ints) => {
                Some(self.graph.add_constant(None, Tensor::from_i64(&[ints.len()], ints)))
            }
        });
        let mut node = Node::new(op, inputs.collect::<Vec<_>>());
        attributes.iter().for_each(|&(name, value)| node.set(name, value));
        let output = self.graph.add_value(self.scope, None);
        let node = self.graph.add_node(self.scope, node, [Some(output)]);
        self.graph.infer_node(node);
        self.existing.insert(key, output);
        self.maybe_dead.push(output);
        Operand::Value(output)
    }
}

/// Splits a polynomial into an operator and two simpler operands.
fn split_last_operation(size: &Dim) -> Option<(&'static str, Dim, Dim)> {
    let mut terms = size.terms()?;
    let negative = terms.iter().rposition(|term| term.coefficient < 0);
    let Term { mut symbols, coefficient } = terms.remove(negative.unwrap_or(terms.len() - 1));
    let term = |symbols, coefficient| Dim::from_terms([Term { symbols, coefficient }]);
    Some(match (terms.is_empty(), coefficient) {
        (false, ..0) => ("Sub", Dim::from_terms(terms), term(symbols, coefficient.checked_neg()?)),
        (false, _) => ("Add", Dim::from_terms(terms), term(symbols, coefficient)),
        (true, 1) => {
            let last = Dim::Symbol(symbols.pop()?);
            ("Mul", term(symbols, 1), last)
        }
        (true, _) => ("Mul", term(symbols, 1), Dim::Fixed(coefficient)),
    })
}

#[cfg(test)]
mod tests {
    use crate::testing::{check_passes, expect};

    #[test]
    fn dimension_is_read_from_the_graph_input() {
        check_passes(
            "sizes",
            "
            input x: f32[B,4]
            a = Relu(x)
            s = Shape(a)
            b = Gather(s, i64[1]{0})
            y = ConstantOfShape(b)
            output y",
            expect![[r#"
                %0: i64[1] = Shape<start=0, end=1>(x)
                y: f32[B] = ConstantOfShape(%0)
                output y
            "#]],
        );
    }

    #[test]
    fn data_dependent_dimension_is_read_from_its_value() {
        check_passes(
            "sizes",
            "
            input x: f32[B,4]
            a = NonZero(x)
            s = Shape(a)
            b = Gather(s, i64[1]{1})
            y = ConstantOfShape(b)
            output y",
            expect![[r#"
                a: i64[2,dim_1] = NonZero(x)
                %0: i64[1] = Shape<start=1, end=2>(a)
                y: f32[dim_1] = ConstantOfShape(%0)
                output y
            "#]],
        );
    }
}
