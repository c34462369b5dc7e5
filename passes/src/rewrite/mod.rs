//! Local rewrites. A [`Rule`] reads the graph around one node and returns a [`Patch`], no match, or
//! a refusal with a reason. Only the driver, [`apply`], changes the graph.

mod branch;
mod commit;
mod driver;
mod patch;
mod rule;
mod shapes;

pub(crate) use branch::build_branch_patch;
pub use branch::inline_branch;
pub(crate) use commit::commit;
pub use driver::apply;
pub use patch::{NewNode, Patch};
pub(crate) use rule::get_single_use_producer;
pub use rule::{Rule, Site, ensure};
pub(crate) use shapes::get_constant_target;
