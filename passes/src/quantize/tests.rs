//! Snapshots of the steps of dynamic quantization, before lowering.

use super::QuantizeInt8;
use crate::testing::{check_dump, expect, select_passes};

#[test]
fn only_constant_weights_are_selected() {
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "select-weights",
        "
            input x: f32[B,128]
            input w: f32[128,128]
            a = MatMul(x, w)
            y = Gemm<transB=1, alpha=2.0>(a, f32[128,128], f32[128])
            output y",
        expect![[r#"
            a: f32[B,128] = MatMul(x, w)
            %0: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=1>(a, f32[128,128])
            %1: f32[B,128] = Mul(%0, f32[]{2.0})
            y: f32[B,128] = Add(%1, f32[128])
            output y
        "#]],
    );
}

#[test]
fn weights_only_keeps_the_matmul() {
    check_dump(
        select_passes("").then(QuantizeInt8 { weights_only: true, ..Default::default() }),
        "select-weights",
        "
            input x: f32[B,128]
            y = MatMul(x, f32[128,128])
            output y",
        expect![[r#"
            %0: f32[128,128] = onnxforge::DequantizeWeight<K=128, N=128, dtype=1, transB=0>(_, f32[128,128])
            y: f32[B,128] = MatMul(x, %0)
            output y
        "#]],
    );
}

#[test]
fn three_projections_are_packed() {
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "pack-projections",
        "
            input x: f32[B,128]
            a = MatMul(x, f32[128,128])
            q = Add(a, f32[128])
            k = MatMul(x, f32[128,128])
            v = MatMul(x, f32[128,128])
            output q, k, v",
        expect![[r#"
            %0: f32[B,384] = onnxforge::QuantizedLinear<K=128, N=384, dtype=1, transB=0, packed_count=3>(x, f32[128,384])
            %1: f32[B,384] = Add(%0, f32[384])
            q: f32[B,128], k: f32[B,128], v: f32[B,128] = Split<axis=-1>(%1, i64[3]{128,128,128})
            output q, k, v
        "#]],
    );
}

#[test]
fn two_projections_are_not_packed() {
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "pack-projections",
        "
            input x: f32[B,128]
            k = MatMul(x, f32[128,128])
            v = MatMul(x, f32[128,128])
            output k, v",
        expect![[r#"
            k: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=0>(x, f32[128,128])
            v: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=0>(x, f32[128,128])
            output k, v
        "#]],
    );
}

#[test]
fn bias_is_folded_unless_the_norm_has_another_use() {
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "fold-biases",
        "
            input x: f32[B,128]
            n = LayerNormalization(x, f32[128], f32[128])
            a = MatMul(n, f32[128,128])
            y = Add(a, f32[128])
            output y",
        expect![[r#"
            %0: f32[B,128] = LayerNormalization(x, f32[128], f32[128])
            y: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=0>(%0, f32[128,128])
            output y
        "#]],
    );
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "fold-biases",
        "
            input x: f32[B,128]
            n = LayerNormalization(x, f32[128], f32[128])
            a = MatMul(n, f32[128,128])
            y = Add(a, f32[128])
            output y, n",
        expect![[r#"
            n: f32[B,128] = LayerNormalization(x, f32[128], f32[128])
            a: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=0>(n, f32[128,128])
            y: f32[B,128] = Add(a, f32[128])
            output y, n
        "#]],
    );
}

#[test]
fn smoothing_is_folded_into_the_norm() {
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "encode-weights",
        "
            input x: f32[B,128]
            n = LayerNormalization(x, f32[128], f32[128])
            y = MatMul(n, f32[128,128])
            output y",
        expect![[r#"
            n: f32[B,128] = LayerNormalization(x, f32[128], f32[128])
            y: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=1>(n, i8[128,128], f32[128], f32[16,16], _, f32[128])
            output y
        "#]],
    );
    check_dump(
        select_passes("").then(QuantizeInt8::default()),
        "fold-smoothing",
        "
            input x: f32[B,128]
            n = LayerNormalization(x, f32[128], f32[128])
            y = MatMul(n, f32[128,128])
            output y",
        expect![[r#"
            %0: f32[B,128] = LayerNormalization(x, f32[128], f32[128])
            y: f32[B,128] = onnxforge::QuantizedLinear<K=128, N=128, dtype=1, transB=1>(%0, i8[128,128], f32[128], f32[16,16])
            output y
        "#]],
    );
}
