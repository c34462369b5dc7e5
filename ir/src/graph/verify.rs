//! The graph's invariants, checked after every pass in debug builds.

use super::{Graph, ScopeId, Source, Use, ValueId};
use crate::{Error, Result};

impl Graph {
    /// Checks that every use refers to a defined, visible value whose use list contains it, and
    /// that the graph has no cycle.
    pub fn verify(&self) -> Result<()> {
        let mut use_count = 0;
        let mut check = |id: ValueId, consumer: Use, index: u32| {
            let value = self.value(id);
            use_count += 1;
            let violation = if matches!(value.source, Source::Removed) {
                "is not defined"
            } else if !self.enclosing(self.scope_of(consumer)).any(|scope| scope == value.scope) {
                "is used outside its subgraph"
            } else if value.uses.get(index as usize) != Some(&consumer) {
                "has a consumer that is missing from its use list"
            } else {
                return Ok(());
            };
            Err(Error::invalid_model(format!("value {} {violation}", self.value_ref(id))))
        };
        for node in self.nodes() {
            for (slot, (input, &index)) in node.inputs.iter().zip(&node.use_indices).enumerate() {
                input.map_or(Ok(()), |id| check(id, Use::Input(node.id, slot as u32), index))?;
            }
        }
        for scope in (0..self.scopes.len()).map(ScopeId::from_index) {
            for (slot, output) in self.scope(scope).outputs.iter().enumerate() {
                check(output.value, Use::Output(scope, slot as u32), output.use_index)?;
            }
            self.try_order(scope)?;
        }
        match use_count == self.values.iter().map(|value| value.uses.len()).sum::<usize>() {
            true => Ok(()),
            false => Err(Error::invalid_model("a use list contains a removed consumer".into())),
        }
    }
}
