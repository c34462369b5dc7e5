//! Snapshots of attention fusion, whose rules run together.

use crate::testing::{check_passes, check_unchanged, expect};

const PASSES: &str = "fuse-attention simplify fold sizes share-weights share-nodes";

/// An attention block with a query of 4 heads. `operands` defines `k` and `v`, and `scores` computes
/// the weights `p` from `s`.
fn make_graph(operands: &str, scores: &str) -> String {
    format!(
        "input q: f32[2,4,3,8]
        {operands}
        t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, t)
        {scores}
        y = MatMul(p, v)
        output y"
    )
}

const OPERANDS: &str = "input k: f32[2,4,5,8]\ninput v: f32[2,4,5,8]";
const SOFTMAX: &str = "p = Softmax(s)";

#[test]
fn softmax_must_be_over_the_keys() {
    check_passes(
        PASSES,
        &make_graph(OPERANDS, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(%1, k, v)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
    check_unchanged("fuse-attention", &make_graph(OPERANDS, "p = Softmax<axis=2>(s)"));
}

#[test]
fn scale_and_additive_mask_are_absorbed() {
    let scores = "
            input mask: f32[2,1,3,5]
            a = Mul(s, f32[]{0.25})
            b = Add(a, mask)
            p = Softmax(b)";
    check_passes(
        PASSES,
        &make_graph(OPERANDS, scores),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=0.25>(%1, k, v, mask)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}

#[test]
fn unknown_operation_on_the_scores_prevents_fusion() {
    check_unchanged("fuse-attention", &make_graph(OPERANDS, "a = Relu(s)\np = Softmax(a)"));
}

#[test]
fn key_scale_is_absorbed() {
    let operands = "
            input x: f32[2,4,5,8]
            input v: f32[2,4,5,8]
            k = Mul(x, f32[]{0.5})";
    check_passes(
        PASSES,
        &make_graph(operands, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=0.5>(%1, x, v)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}

#[test]
fn head_split_is_absorbed() {
    let operands = "
            input x: f32[2,5,32]
            a = Reshape(x, i64[4]{0,0,4,8})
            k = Transpose<perm=[0,2,1,3]>(a)
            v = Identity(k)";
    check_passes(
        PASSES,
        &make_graph(operands, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(%1, x, x)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}

#[test]
fn consecutively_repeated_heads_are_grouped() {
    let operands = "
            input x: f32[2,2,5,8]
            a = Unsqueeze(x, i64[1]{2})
            b = Expand(a, i64[5]{1,1,2,1,1})
            k = Reshape(b, i64[4]{0,4,5,8})
            v = Identity(k)";
    check_passes(
        PASSES,
        &make_graph(operands, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=2, scale=1.0>(%1, x, x)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}

#[test]
fn alternating_heads_are_not_grouped() {
    let operands = "
            input x: f32[2,2,5,8]
            k = Tile(x, i64[4]{1,2,1,1})
            v = Identity(k)";
    check_passes(
        PASSES,
        &make_graph(operands, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        k: f32[2,4,5,8] = Tile(x, i64[4]{1,2,1,1})
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(%1, k, k)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}

#[test]
fn cache_is_absorbed() {
    let operands = "
            input past_k: f32[2,4,P,8]
            input past_v: f32[2,4,P,8]
            input x: f32[2,3,32]
            a = Reshape(x, i64[4]{0,0,4,8})
            new = Transpose<perm=[0,2,1,3]>(a)
            k = Concat<axis=2>(past_k, new)
            v = Concat<axis=2>(past_v, new)";
    check_passes(
        PASSES,
        &(make_graph(operands, SOFTMAX) + ", k, v"),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        %2: f32[2,3,32], k: f32[2,4,P + 3,8], v: f32[2,4,P + 3,8] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(%1, x, x, _, past_k, past_v)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y, k, v
    "#]],
    );
}

#[test]
fn only_an_attention_cache_gets_the_batch_of_the_new_keys() {
    check_passes(
        PASSES,
        "
            input x: f32[B,S,32]
            r = Reshape(x, i64[4]{0,0,4,8})
            q = Transpose<perm=[0,2,1,3]>(r)
            input past: f32[C,4,P,8]
            k = Concat<axis=2>(past, q)
            t = Transpose<perm=[0,1,3,2]>(k)
            s = MatMul(q, t)
            p = Softmax(s)
            y = MatMul(p, k)
            output y",
        expect![[r#"
            %0: i64[1] = Shape<start=0, end=1>(x)
            %1: i64[4] = Mul(%0, i64[4]{1,0,0,0})
            %2: f32[B,4,P,8] = Reshape(past, %1)
            r: f32[B,S,4,8] = Reshape(x, i64[4]{0,0,4,8})
            q: f32[B,4,S,8] = Transpose<perm=[0,2,1,3]>(r)
            k: f32[B,4,S + P,8] = Concat<axis=2>(%2, q)
            %3: f32[B,S,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(x, k, k)
            %4: f32[B,S,4,8] = Reshape(%3, i64[4]{0,0,4,8})
            y: f32[B,4,S,8] = Transpose<perm=[0,2,1,3]>(%4)
            output y
        "#]],
    );
    check_unchanged(
        "fuse-attention",
        "
            input x: f32[B,S,32]
            r = Reshape(x, i64[4]{0,0,4,8})
            q = Transpose<perm=[0,2,1,3]>(r)
            input past: f32[C,4,P,8]
            k = Concat<axis=2>(past, q)
            output k",
    );
}

#[test]
fn mask_batch_does_not_expand_operands_whose_element_count_is_kept() {
    check_passes(
        PASSES,
        "
            input x: f32[B,S,32]
            r = Reshape(x, i64[4]{0,0,4,8})
            q = Transpose<perm=[0,2,1,3]>(r)
            input mask: f32[M,1,1,S]
            t = Transpose<perm=[0,1,3,2]>(q)
            s = MatMul(q, t)
            a = Add(s, mask)
            p = Softmax(a)
            h = MatMul(p, q)
            u = Transpose<perm=[0,2,1,3]>(h)
            shape = Shape(x)
            y = Reshape<allowzero=1>(u, shape)
            output y",
        expect![[r#"
            r: f32[B,S,4,8] = Reshape(x, i64[4]{0,0,4,8})
            %0: f32[B,4,S,8] = Transpose<perm=[0,2,1,3]>(r)
            %1: i64[1] = Shape<start=1, end=2>(x)
            %2: i64[2] = Concat<axis=0>(%1, %1)
            %3: f32[M,1,S,dim_1] = Expand(mask, %2)
            %4: i64[1] = Shape<start=0, end=1>(x)
            %5: i64[B] = Expand(i64[1]{0}, %4)
            %6: i64[1] = Shape<start=0, end=1>(mask)
            %7: i64[dim_2] = Expand(%5, %6)
            %8: i64[1] = Shape<start=0, end=1>(%7)
            %9: bool[1] = Equal(%4, %8)
            %10: i64[1] = Where(%9, %6, i64[1]{1})
            %11: i64[4] = Concat<axis=0>(%10, i64[1]{1}, %1, %1)
            %12: f32[dim_3,1,S,S] = Reshape<allowzero=1>(%3, %11)
            %13: f32[B,S,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(x, %0, %0, %12)
            output %13
        "#]],
    );
}

#[test]
fn concat_along_the_heads_is_not_a_cache() {
    let operands = "
            input x: f32[2,2,5,8]
            input z: f32[2,2,5,8]
            k = Concat<axis=1>(x, z)
            v = Concat<axis=1>(z, x)";
    check_passes(
        PASSES,
        &make_graph(operands, SOFTMAX),
        expect![[r#"
        %0: f32[2,3,4,8] = Transpose<perm=[0,2,1,3]>(q)
        %1: f32[2,3,32] = Reshape(%0, i64[3]{0,0,32})
        k: f32[2,4,5,8] = Concat<axis=1>(x, z)
        v: f32[2,4,5,8] = Concat<axis=1>(z, x)
        %2: f32[2,3,32] = onnxforge::Attention<heads=4, kv_heads=4, scale=1.0>(%1, k, v)
        %3: f32[2,3,4,8] = Reshape(%2, i64[4]{0,0,4,8})
        y: f32[2,4,3,8] = Transpose<perm=[0,2,1,3]>(%3)
        output y
    "#]],
    );
}
