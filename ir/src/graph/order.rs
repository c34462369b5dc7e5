//! Topological orders. The graph stores no order; it is derived from the edges.

use rustc_hash::FxHashMap;

use super::{Graph, NodeId, ScopeId, Source, ValueId};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Unvisited,
    InProgress,
    Done,
}

/// The index of each node within its scope: an array for the main graph, and a map for subgraphs,
/// which may be numerous and small.
enum NodePositions {
    Dense(Vec<u32>),
    Sparse(FxHashMap<NodeId, u32>),
}

impl NodePositions {
    fn get_mut(&mut self, node: NodeId) -> &mut u32 {
        match self {
            Self::Dense(positions) => &mut positions[node.index()],
            Self::Sparse(positions) => positions.entry(node).or_default(),
        }
    }
}

impl Graph {
    /// The nodes of `scope` in topological order.
    ///
    /// # Panics
    /// If the graph has a cycle. Loading rejects such a graph.
    pub fn order(&self, scope: ScopeId) -> Vec<NodeId> {
        self.try_order(scope).expect("the graph has no cycle")
    }

    pub(super) fn invalidate_order(&mut self) {
        self.main_order.take();
        self.is_sorted = false;
    }

    pub(crate) fn try_order(&self, scope: ScopeId) -> Result<Vec<NodeId>> {
        if let Some(cached) = self.main_order.get().filter(|_| scope == ScopeId::MAIN) {
            return Ok(cached.clone());
        }
        let order = self.sort_topologically(scope, self.list_live_nodes(scope))?;
        if scope == ScopeId::MAIN {
            self.main_order.get_or_init(|| order.clone());
        }
        Ok(order)
    }

    /// All nodes in topological order, with those of a subgraph directly before its owner.
    pub fn get_recursive_order(&self) -> Vec<NodeId> {
        fn visit(graph: &Graph, scope: ScopeId, order: &mut Vec<NodeId>) {
            for id in graph.order(scope) {
                graph.node(id).subgraphs().for_each(|inner| visit(graph, inner, order));
                order.push(id);
            }
        }
        if self.scopes.len() == 1 {
            return self.order(ScopeId::MAIN);
        }
        let mut order = Vec::new();
        visit(self, ScopeId::MAIN, &mut order);
        order
    }

    /// Sorts nodes depth-first from the outputs, so that the order depends on the graph's structure
    /// and not on its edit history.
    pub fn sort(&mut self) {
        if self.is_sorted {
            return;
        }
        for scope in (0..self.scopes.len()).map(ScopeId::from_index) {
            let outputs = self.scope(scope).outputs.iter();
            let roots = outputs.filter_map(|output| self.get_producer_in(scope, output.value));
            let order = self.sort_topologically(scope, roots.chain(self.list_live_nodes(scope)));
            self.scopes[scope.index()].nodes = order.expect("the graph has no cycle");
        }
        (self.main_order, self.is_sorted) = (self.scope(ScopeId::MAIN).nodes.clone().into(), true);
    }

    fn list_live_nodes(&self, scope: ScopeId) -> impl Iterator<Item = NodeId> {
        self.scope(scope).nodes.iter().copied().filter(|&id| self.contains(id))
    }

    fn get_producer_in(&self, scope: ScopeId, value: ValueId) -> Option<NodeId> {
        let value = self.value(value);
        let Source::Output(node, _) = value.source else { return None };
        (value.scope == scope).then_some(node)
    }

    /// Calls `visit` with each value that node `id` consumes, directly or inside its subgraphs.
    pub fn for_each_read(&self, id: NodeId, visit: &mut dyn FnMut(ValueId)) {
        let node = self.node(id);
        node.inputs.iter().flatten().for_each(|&input| visit(input));
        if self.scopes.len() == 1 {
            return;
        }
        for scope in node.subgraphs() {
            self.list_live_nodes(scope).for_each(|inner| self.for_each_read(inner, visit));
            self.scope(scope).outputs.iter().for_each(|output| visit(output.value));
        }
    }

    fn sort_topologically(
        &self,
        scope: ScopeId,
        roots: impl Iterator<Item = NodeId>,
    ) -> Result<Vec<NodeId>> {
        let mut positions = match scope {
            ScopeId::MAIN => NodePositions::Dense(vec![0; self.nodes.len()]),
            _ => NodePositions::Sparse(FxHashMap::default()),
        };
        // Collecting the edges first lets cache misses overlap; the search would stall on each.
        let (mut producers, mut starts) = (Vec::new(), vec![0]);
        for (position, id) in self.list_live_nodes(scope).enumerate() {
            *positions.get_mut(id) = position as u32;
            self.for_each_read(id, &mut |input| {
                producers.extend(self.get_producer_in(scope, input))
            });
            starts.push(producers.len());
        }
        let mut visits = vec![Visit::Unvisited; starts.len()];
        // An explicit stack, because recursion would overflow on deep graphs.
        let (mut order, mut stack) = (Vec::new(), Vec::new());
        for root in roots {
            stack.push((root, false));
            while let Some((id, has_inputs_ready)) = stack.pop() {
                let position = *positions.get_mut(id) as usize;
                let visit = &mut visits[position];
                match (*visit, has_inputs_ready) {
                    (_, true) => {
                        *visit = Visit::Done;
                        order.push(id);
                    }
                    (Visit::Unvisited, _) => {
                        *visit = Visit::InProgress;
                        stack.push((id, true));
                        let node_producers = &producers[starts[position]..starts[position + 1]];
                        stack
                            .extend(node_producers.iter().rev().map(|&producer| (producer, false)));
                    }
                    (Visit::InProgress, _) => {
                        let node = self.node_ref(id);
                        return Err(Error::invalid_model(format!(
                            "the graph has a cycle through {node}"
                        )));
                    }
                    (Visit::Done, _) => {}
                }
            }
        }
        Ok(order)
    }
}
