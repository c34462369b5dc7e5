//! Assigns each value a name that is unique among those visible to its consumers.

use rustc_hash::FxHashSet;
use smol_str::{SmolStr, format_smolstr};

use crate::{Graph, ValueId};

const GENERATED_PREFIX: &str = "_v";

pub(crate) fn is_generated_name(name: &str) -> bool {
    name.strip_prefix(GENERATED_PREFIX).is_some_and(|number| number.parse::<u32>().is_ok())
}

pub(super) struct Names {
    value_names: Vec<SmolStr>,
    visible: FxHashSet<SmolStr>,
    /// In claim order, so that leaving a subgraph releases its names for sibling subgraphs.
    claimed: Vec<SmolStr>,
    generated_count: usize,
}

impl Names {
    pub fn new(graph: &Graph) -> Self {
        let value_names = vec![SmolStr::default(); graph.next_value().index()];
        Self { value_names, visible: Default::default(), claimed: Vec::new(), generated_count: 0 }
    }

    pub fn get(&self, value: ValueId) -> &str {
        &self.value_names[value.index()]
    }

    /// Reserves `preferred` if it is unused, or else a generated name.
    pub fn claim(&mut self, preferred: Option<&SmolStr>) -> SmolStr {
        let mut name = preferred.cloned().unwrap_or_default();
        while name.is_empty() || !self.visible.insert(name.clone()) {
            name = format_smolstr!("{GENERATED_PREFIX}{}", self.generated_count);
            self.generated_count += 1;
        }
        self.claimed.push(name.clone());
        name
    }

    /// Claims `name` even if an outer scope has it, which it then shadows.
    pub fn shadow(&mut self, name: &SmolStr) -> SmolStr {
        if self.visible.contains(name) { name.clone() } else { self.claim(Some(name)) }
    }

    pub fn set(&mut self, value: ValueId, name: SmolStr) {
        self.value_names[value.index()] = name;
    }

    /// Gives `value` a name, unless it has one.
    pub fn assign(&mut self, graph: &Graph, value: ValueId) {
        if self.get(value).is_empty() {
            self.value_names[value.index()] = self.claim(graph.value(value).name.as_ref());
        }
    }

    pub fn checkpoint(&self) -> usize {
        self.claimed.len()
    }

    pub fn release_since(&mut self, checkpoint: usize) {
        for name in self.claimed.drain(checkpoint..) {
            self.visible.remove(&name);
        }
    }
}
