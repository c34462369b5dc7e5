//! Upper bounds on what a model may contain. Each is far above any real model.

/// The newest IR version that we can rewrite.
pub const IR_VERSION: i64 = 14;
/// The newest standard opset that we can rewrite.
pub const OPSET: i64 = 29;
/// The maximum rank of a tensor.
pub const RANK: usize = 64;
/// The maximum nesting depth of subgraphs and function calls.
pub const NESTING: usize = 30;
/// The maximum number of nodes that inlining local functions may add.
pub const INLINED_NODES: usize = 1_000_000;
