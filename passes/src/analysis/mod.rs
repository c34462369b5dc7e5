//! Read-only graph analyses that several stages use.

pub(crate) mod broadcast;
pub(crate) mod causal_mask;
pub(crate) mod constants;
pub(crate) mod magnitude;
pub(crate) mod mask_range;
pub(crate) mod mean;
pub(crate) mod sensitivity;
