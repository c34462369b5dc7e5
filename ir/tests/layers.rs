//! Checks that imports between the crate's modules point one way.

mod support;

#[test]
fn modules_import_only_lower_layers() {
    support::check_layers(&[
        "limits", "error", "id", "axes", "proto", "dtype", "dim", "tensor", "types", "graph",
        "ops", "infer", "model", "write", "read", "model_io",
    ]);
}
