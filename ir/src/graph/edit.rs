//! Graph mutations. Each one keeps the use lists consistent.

use smol_str::SmolStr;

use super::{Graph, Node, NodeId, OpHash, Output, Scope, ScopeId, Source, Use, Value, ValueId};
use crate::proto::ValueInfoProto;
use crate::{Tensor, Type};

impl Graph {
    /// Adds an empty subgraph inside `parent`.
    pub fn add_scope(&mut self, parent: ScopeId) -> ScopeId {
        self.scopes.push(Scope { parent: Some(parent), ..Scope::default() });
        ScopeId::from_index(self.scopes.len() - 1)
    }

    /// Adds a value without a definition. [`Graph::add_node`] or [`Graph::set_constant`] defines
    /// it.
    pub fn add_value(&mut self, scope: ScopeId, name: Option<SmolStr>) -> ValueId {
        let (source, ty, uses) = (Source::Removed, Type::Unknown, Default::default());
        self.values.push(Value { name, source, scope, ty, declared: None, uses });
        ValueId::from_index(self.values.len() - 1)
    }

    /// Adds a constant that is visible in every scope.
    pub fn add_constant(&mut self, name: Option<SmolStr>, tensor: Tensor) -> ValueId {
        let id = self.add_value(ScopeId::MAIN, name);
        self.set_constant(id, tensor);
        id
    }

    /// Redefines value `id` as the constant `tensor`.
    pub fn set_constant(&mut self, id: ValueId, tensor: Tensor) {
        self.detach(id);
        let value = self.value_mut(id);
        value.ty = Type::from_constant(&tensor);
        (value.source, value.scope) = (Source::Constant(tensor), ScopeId::MAIN);
    }

    /// Appends an input to `scope`.
    pub fn add_input(&mut self, scope: ScopeId, declared: ValueInfoProto) -> ValueId {
        let id = self.add_value(scope, Some(declared.name().into()));
        let value = self.value_mut(id);
        (value.source, value.declared) = (Source::Input { default: None }, Some(declared.into()));
        self.scope_mut(scope).inputs.push(id);
        id
    }

    /// Appends an output to `scope` that returns `value`.
    pub fn add_output(&mut self, scope: ScopeId, value: ValueId, declared: ValueInfoProto) {
        let slot = self.scope(scope).outputs.len() as u32;
        self.scope_mut(scope).outputs.push(Output { value, use_index: 0, declared });
        self.link(value, Use::Output(scope, slot));
    }

    /// Removes the outputs of `scope`, and keeps the nodes that compute them.
    pub fn take_outputs(&mut self, scope: ScopeId) -> Vec<Output> {
        for slot in 0..self.scope(scope).outputs.len() {
            self.unlink(self.scope(scope).outputs[slot].value, Use::Output(scope, slot as u32));
        }
        std::mem::take(&mut self.scope_mut(scope).outputs)
    }

    /// Adds `node` to `scope` as the producer of `outputs`. An output that has another producer is
    /// moved to `node`, and keeps its name, type and consumers.
    pub fn add_node(
        &mut self,
        scope: ScopeId,
        mut node: Node,
        outputs: impl IntoIterator<Item = Option<ValueId>>,
    ) -> NodeId {
        self.invalidate_order();
        let id = NodeId::from_index(self.nodes.len());
        (node.scope, node.outputs) = (scope, outputs.into_iter().collect());
        node.use_indices = node.inputs.iter().map(|_| 0).collect();
        for (index, output) in node.outputs.iter().enumerate() {
            if let Some(output) = *output {
                self.detach(output);
                let value = self.value_mut(output);
                (value.source, value.scope) = (Source::Output(id, index), scope);
            }
        }
        for subgraph in node.subgraphs() {
            let subgraph = self.scope_mut(subgraph);
            (subgraph.parent, subgraph.owner) = (Some(scope), Some(id));
        }
        let inputs = node.inputs.clone();
        self.op_hashes.push(OpHash::of(node.op()));
        self.nodes.push(Some(node));
        self.scope_mut(scope).nodes.push(id);
        for (slot, input) in inputs.into_iter().enumerate() {
            input.inspect(|&input| self.link(input, Use::Input(id, slot as u32)));
        }
        id
    }

    /// Gives the producer of `id` a new, unused output instead of `id`.
    fn detach(&mut self, id: ValueId) {
        if let Source::Output(node, index) = self.value(id).source {
            self.invalidate_order();
            let replacement = self.add_value(self.value(id).scope, None);
            self.values[replacement.index()].ty = self.value(id).ty.clone();
            self.value_mut(replacement).source = Source::Output(node, index);
            self.node_mut_same_op(node).outputs[index] = Some(replacement);
        }
    }

    /// Sets input `slot` of node `id` to `value`, or makes it absent.
    pub fn set_input(&mut self, id: NodeId, slot: usize, value: Option<ValueId>) {
        let consumer = Use::Input(id, slot as u32);
        if let Some(old) = self.node(id).input_id(slot) {
            self.unlink(old, consumer);
        }
        let node = self.node_mut_same_op(id);
        let length = node.inputs.len().max(slot + 1);
        node.inputs.resize(length, None);
        node.use_indices.resize(length, 0);
        node.inputs[slot] = value;
        value.inspect(|&value| self.link(value, consumer));
    }

    /// Removes input `slot` of node `id`, and moves the later ones forward.
    pub fn remove_node_input(&mut self, id: NodeId, slot: usize) {
        let count = self.node(id).inputs.len();
        for index in slot..count {
            self.set_input(id, index, self.node(id).input_id(index + 1));
        }
        let node = self.node_mut_same_op(id);
        node.inputs.truncate(count - 1);
        node.use_indices.truncate(count - 1);
    }

    /// Removes output `slot` of node `id`, which must be unused, and moves the later ones forward.
    pub fn remove_node_output(&mut self, id: NodeId, slot: usize) {
        self.node_mut_same_op(id).outputs.remove(slot).inspect(|&old| self.mark_removed(old));
        for index in slot..self.node(id).outputs.len() {
            if let Some(output) = self.node(id).output_id(index) {
                self.value_mut(output).source = Source::Output(id, index);
            }
        }
    }

    /// Removes input `slot` of `scope`, which must be unused.
    pub fn remove_scope_input(&mut self, scope: ScopeId, slot: usize) {
        let input = self.scope_mut(scope).inputs.remove(slot);
        self.mark_removed(input);
    }

    /// Removes output `slot` of `scope`, and moves the later ones forward.
    pub fn remove_scope_output(&mut self, scope: ScopeId, slot: usize) {
        for index in slot..self.scope(scope).outputs.len() {
            self.unlink(self.scope(scope).outputs[index].value, Use::Output(scope, index as u32));
        }
        for output in self.scope_mut(scope).outputs.split_off(slot).into_iter().skip(1) {
            self.add_output(scope, output.value, output.declared);
        }
    }

    /// Replaces every use of `old`, including graph outputs, with `new`.
    pub fn replace_uses(&mut self, old: ValueId, new: ValueId) {
        for consumer in std::mem::take(&mut self.value_mut(old).uses) {
            match consumer {
                Use::Input(node, slot) => {
                    self.node_mut_same_op(node).inputs[slot as usize] = Some(new)
                }
                Use::Output(scope, slot) => {
                    self.scope_mut(scope).outputs[slot as usize].value = new
                }
            }
            self.link(new, consumer);
        }
    }

    fn use_index(&mut self, consumer: Use) -> &mut u32 {
        match consumer {
            Use::Input(node, slot) => &mut self.node_mut_same_op(node).use_indices[slot as usize],
            Use::Output(scope, slot) => &mut self.scope_mut(scope).outputs[slot as usize].use_index,
        }
    }

    fn link(&mut self, value: ValueId, consumer: Use) {
        self.invalidate_order();
        *self.use_index(consumer) = self.value(value).uses.len() as u32;
        self.value_mut(value).uses.push(consumer);
    }

    fn unlink(&mut self, value: ValueId, consumer: Use) {
        self.invalidate_order();
        let index = *self.use_index(consumer);
        let uses = &mut self.value_mut(value).uses;
        uses.swap_remove(index as usize);
        if let Some(&moved) = uses.get(index as usize) {
            *self.use_index(moved) = index;
        }
    }

    /// Removes each of `values` that is unused, with its producer, and then whatever becomes
    /// unused. Returns the number of nodes removed.
    pub fn remove_dead_values(&mut self, values: impl IntoIterator<Item = ValueId>) -> usize {
        let (mut pending, mut removed): (Vec<_>, _) = (values.into_iter().collect(), 0);
        while let Some(id) = pending.pop() {
            let is_unused = |id: &ValueId| self.value(*id).uses.is_empty();
            match self.value(id).source {
                _ if !is_unused(&id) => {}
                Source::Constant(_) | Source::Sparse(_) => self.mark_removed(id),
                Source::Output(node, _)
                    if self.node(node).outputs.iter().flatten().all(is_unused) =>
                {
                    self.remove(node, &mut pending);
                    removed += 1;
                }
                _ => {}
            }
        }
        removed
    }

    /// Removes node `id`, whose outputs must be unused, and then whatever becomes unused. Returns
    /// the number of nodes removed.
    pub fn remove_unused_node(&mut self, id: NodeId) -> usize {
        let mut released_inputs = Vec::new();
        self.remove(id, &mut released_inputs);
        1 + self.remove_dead_values(released_inputs)
    }

    fn mark_removed(&mut self, id: ValueId) {
        let value = self.value_mut(id);
        (value.source, value.ty, value.declared) = (Source::Removed, Type::Unknown, None);
    }

    fn remove(&mut self, id: NodeId, released_inputs: &mut Vec<ValueId>) {
        self.invalidate_order();
        for slot in 0..self.node(id).inputs.len() {
            released_inputs.extend(self.node(id).input_id(slot));
            self.set_input(id, slot, None);
        }
        self.op_hashes[id.index()] = OpHash::REMOVED;
        let node = self.nodes[id.index()].take().expect("the node is in the graph");
        node.outputs.iter().flatten().for_each(|&output| self.mark_removed(output));
        for scope in node.subgraphs() {
            // A replacement node may own the subgraph by now.
            if self.scope(scope).owner == Some(id) {
                self.remove_scope(scope, released_inputs);
            }
        }
    }

    fn remove_scope(&mut self, scope: ScopeId, released_inputs: &mut Vec<ValueId>) {
        released_inputs.extend(self.take_outputs(scope).iter().map(Output::value));
        let Scope { nodes, inputs, .. } = std::mem::take(self.scope_mut(scope));
        inputs.into_iter().for_each(|input| self.mark_removed(input));
        for node in nodes {
            if self.contains(node) {
                self.remove(node, released_inputs);
            }
        }
    }

    /// Moves the nodes of `subgraph`, which must have no inputs, into its parent scope.
    pub fn hoist(&mut self, subgraph: ScopeId) {
        let Some(parent) = self.scope(subgraph).parent else { return };
        self.invalidate_order();
        for id in std::mem::take(&mut self.scope_mut(subgraph).nodes) {
            if !self.contains(id) {
                continue;
            }
            self.node_mut_same_op(id).scope = parent;
            self.scope_mut(parent).nodes.push(id);
            let node = self.node(id).clone();
            node.outputs.iter().flatten().for_each(|&output| self.value_mut(output).scope = parent);
            node.subgraphs().for_each(|inner| self.scope_mut(inner).parent = Some(parent));
        }
    }
}
