//! Checks that imports between the crate's modules point one way.

#[path = "../../ir/tests/support/mod.rs"]
mod support;

#[test]
fn modules_import_only_lower_layers() {
    support::check_layers(&[
        "numerics",
        "workarounds",
        "ops",
        "text",
        "diagnostics",
        "config",
        "context",
        "rewrite",
        "analysis",
        "opset",
        "kernel_calls",
        "interface raise cleanup fuse quantize lower",
        "pipeline",
        "testing",
    ]);
}
