//! Typed indices into a graph's arenas.

macro_rules! ids {
    ($($(#[$doc:meta])* $Id:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $Id(u32);

        impl $Id {
            /// The id with this index in its arena.
            pub fn from_index(index: usize) -> Self {
                Self(index as u32)
            }

            /// The index in its arena.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}
ids!(
    /// Identifies a node. Ids are not reused after a node is removed.
    NodeId,
    /// Identifies a value: an input, a constant or a node's output.
    ValueId,
    /// The main graph, or the body of an If, Loop or Scan.
    ScopeId
);

impl ScopeId {
    /// The main graph.
    pub const MAIN: Self = Self(0);
}
