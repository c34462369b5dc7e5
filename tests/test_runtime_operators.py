"""Fused operators from any tool are raised to what they compute, or left with a reason."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from support import (
    FIXTURES,
    assert_agree,
    assert_close,
    make_random_array,
    optimize,
    run_command,
    run_model,
)

RAISED = "fused operators raised"
# The batch, queries, cached keys, heads and head size.
B, S, P, N, H = 2, 3, 4, 2, 8
D = N * H
LOWEST = float(np.finfo(np.float32).min)


def i32(*values):
    return np.array(values, np.int32)


class Case:
    """One node. Its inputs are None, arrays that are fed, or `weight`s.

    A fed axis of size B, S, P or P + S is dynamic, except for the heads of a cache or operand.
    """

    def __init__(self, op, *inputs, outputs="y", opset=18, **attributes):
        domain, _, name = op.rpartition(".")
        self.op, self.feeds = name, {}
        names, declared, weights = [], [], []
        for index, value in enumerate(inputs):
            names.append("" if value is None else f"in{index}")
            if isinstance(value, onnx.TensorProto):
                weights.append(numpy_helper.from_array(numpy_helper.to_array(value), names[-1]))
            elif value is not None:
                self.feeds[names[-1]] = value
                dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
                declared.append(
                    helper.make_tensor_value_info(names[-1], dtype, get_declared_dims(value))
                )
        results = outputs.split(",")
        domain = domain and "com.microsoft"
        node = helper.make_node(name, names, results, "fused", domain=domain, **attributes)
        dtypes = {"counts": onnx.TensorProto.INT32}
        returned = [
            helper.make_tensor_value_info(result, dtypes.get(result, onnx.TensorProto.FLOAT), None)
            for result in results
            if result
        ]
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], "g", declared, returned, weights)
        self.model = helper.make_model(graph, opset_imports=imports, ir_version=10)

    def fixed(self):
        """The same with every size fixed."""
        for declared in self.model.graph.input:
            shape = self.feeds[declared.name].shape
            for dim, size in zip(declared.type.tensor_type.shape.dim, shape, strict=True):
                dim.dim_value = size
        return self


def get_declared_dims(array):
    symbols = {B: "batch", S: "queries", P: "past", P + S: "total"}
    is_by_head = array.ndim >= 4
    return [
        size if is_by_head and axis in (array.ndim - 3, array.ndim - 5) else symbols.get(size, size)
        for axis, size in enumerate(array.shape)
    ]


def make_weight(*shape, seed=0):
    return numpy_helper.from_array(make_random_array(*shape, seed=seed) / 2)


def name_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


X, SKIP = make_random_array(B, S, D), make_random_array(B, S, D, seed=1)
GAMMA, BETA, BIAS = (make_weight(D, seed=seed) for seed in range(3))
# Small enough for the default epsilons to differ in their results.
TINY = X / 1000
COS, SIN = make_weight(12, H // 2), make_weight(12, H // 2, seed=1)
PART_TABLES = make_weight(12, H // 4), make_weight(12, H // 4, seed=1)
POSITIONS = np.array([[4, 0, 7], [1, 2, 3]])
IDS, SEGMENTS = i32([5, 0, 9], [1, 1, 2]), i32([0, 1, 1], [0, 0, 1])
WORDS, POSITION_EMBEDDINGS, KINDS = make_weight(10, D), make_weight(8, D), make_weight(2, D)


def make_embedding_case(segments=None, mask=None, positions=None, outputs="y,counts"):
    tables = WORDS, POSITION_EMBEDDINGS, None if segments is None else KINDS
    inputs = IDS, segments, *tables, GAMMA, BETA, mask, positions
    return Case("ms.EmbedLayerNormalization", *inputs, outputs=outputs)


def make_rotary_case(x, positions, tables=(COS, SIN), **attributes):
    return Case("ms.RotaryEmbedding", x, positions, *tables, **attributes)


def make_gemm_case(activation, **parameters):
    inputs = make_random_array(5, D), make_weight(6, D), make_weight(6)
    parameters = {f"activation_{name}": value for name, value in parameters.items()}
    return Case("ms.FusedGemm", *inputs, transB=1, alpha=0.5, activation=activation, **parameters)


SIMPLE = {
    "gelu": Case("ms.Gelu", X),
    "bias gelu": Case("ms.BiasGelu", X, BIAS),
    "fast gelu": Case("ms.FastGelu", X),
    "fast gelu with a bias": Case("ms.FastGelu", X, BIAS),
    "quick gelu": Case("ms.QuickGelu", X),
    "silu": Case("ms.QuickGelu", X, alpha=1.0),
    "rms": Case("SimplifiedLayerNormalization", TINY, GAMMA),
    "rms over two axes": Case(
        "SimplifiedLayerNormalization", X, make_weight(S, D), axis=1, epsilon=0.1
    ),
    "skip": Case("ms.SkipLayerNormalization", TINY, TINY, GAMMA),
    "skip with everything": Case(
        "ms.SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, outputs="y,,,sum", epsilon=0.1
    ),
    "skip that broadcasts": Case("ms.SkipLayerNormalization", X, SKIP[0], GAMMA, BETA),
    "skip rms": Case("ms.SkipSimplifiedLayerNormalization", TINY, TINY, GAMMA),
    "skip rms with a bias": Case(
        "ms.SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, outputs="y,,,sum"
    ),
    "embedding": make_embedding_case(),
    "embedding with a mask": make_embedding_case(
        SEGMENTS, i32([1, 1, 0], [0, 2, 1]), outputs="y,counts,sum"
    ),
    "embedding with positions": make_embedding_case(positions=i32([3, 1, 2], [7, 0, 0])),
    "embedding with shared positions": make_embedding_case(positions=i32([3, 1, 2])),
    "rotary": make_rotary_case(X, POSITIONS),
    "rotary by head": make_rotary_case(make_random_array(B, N, S, H), POSITIONS, interleaved=1),
    "rotary in part": make_rotary_case(
        X, POSITIONS, PART_TABLES, num_heads=N, rotary_embedding_dim=H // 2
    ),
    "rotary from an offset": make_rotary_case(X, np.array([5]), scale=2.0),
    "rotary by head from an offset": make_rotary_case(make_random_array(B, N, S, H), np.array([5])),
    "scaled product": Case("ms.FusedMatMul", X, make_weight(5, D), transB=1, alpha=0.3),
    "product with a vector": Case(
        "ms.FusedMatMul", make_random_array(D), make_weight(D, 5), transA=1
    ),
    **{
        f"product with {' '.join(flags)}": Case(
            "ms.FusedMatMul",
            make_random_array(5, 5, 5, 5),
            make_weight(5, 5, 5, 5, seed=1),
            **dict.fromkeys(flags, 1),
        )
        for flags in [["transA"], ["transBatchA"], ["transBatchB", "transB", "transA"]]
    },
    "gemm relu": make_gemm_case("Relu"),
    "gemm leaky relu": make_gemm_case("LeakyRelu", alpha=0.2),
    "gemm hard sigmoid": make_gemm_case("HardSigmoid", alpha=0.3, beta=0.4),
    "gemm selu": make_gemm_case("Selu", alpha=1.5, gamma=1.2),
}

Q, K, V = (make_random_array(B, S, D, seed=seed) for seed in range(3))
PAST = make_random_array(B, N, P, H), make_random_array(B, N, P, H, seed=1)
BY_HEAD = make_random_array(B, N, 5, H), make_random_array(B, N, 5, H, seed=1)
QKV_BIAS = make_weight(3 * D)
CACHED = "y,keys,values"
# Left padding, a masked key in the middle, and values other than 0 and 1.
MASK = i32([0, 0, 1, 1, 1, 0, 1], [2, -1, 1, 1, 1, 1, 0])
MASKS = {
    "lengths": i32(7, 5),
    "ends and starts": i32(7, 6, 2, 0),
    "rows": MASK,
    "a row for each query": np.stack([np.roll(MASK, shift, 1) for shift in range(S)], 1),
}


def make_multi_head_case(
    kv=(K, V), bias=None, mask=None, added=None, past=(), outputs=None, **attributes
):
    inputs = Q, *kv, bias, mask, added, *past
    outputs = outputs or (CACHED if past else "y")
    return Case("ms.MultiHeadAttention", *inputs, outputs=outputs, num_heads=N, **attributes)


def make_packed_attention_case(
    mask=None, past=None, added=None, columns=3 * D, outputs=None, **attributes
):
    inputs = X, make_weight(D, columns), make_weight(columns), mask, past, added
    outputs = outputs or ("y" if past is None else "y,present")
    return Case("ms.Attention", *inputs, outputs=outputs, num_heads=N, **attributes)


STACKED = np.stack(PAST)
ATTENTION = {
    "heads": make_multi_head_case(),
    "heads with a scale": make_multi_head_case(scale=0.2, added=make_random_array(1, N, S, S)),
    "heads with a past": make_multi_head_case(past=PAST, added=make_random_array(B, 1, S, P + S)),
    "heads with a present alone": make_multi_head_case(bias=QKV_BIAS, outputs=CACHED),
    "heads with wider values": make_multi_head_case(
        (K, make_random_array(B, S, 2 * D)), bias=make_weight(4 * D)
    ),
    "heads already split": make_multi_head_case(BY_HEAD, bias=QKV_BIAS, mask=MASK[:, :5]),
    "heads with a computed bias": make_multi_head_case(bias=make_random_array(3 * D)),
    "heads with lengths": make_multi_head_case(mask=i32(3, 1)),
    "heads with a weak mask": make_multi_head_case(mask=MASK[:, :S], mask_filter_value=-2.0),
    "heads with rows": make_multi_head_case(bias=QKV_BIAS, mask=MASK, past=PAST),
    "heads with a row for each query": make_multi_head_case(
        mask=MASKS["a row for each query"], past=PAST
    ),
    "causal heads": make_multi_head_case(unidirectional=1).fixed(),
    "causal heads with everything": make_multi_head_case(
        (K, V), QKV_BIAS, MASK, make_random_array(B, N, S, P + S), PAST, unidirectional=1
    ).fixed(),
    "projection": make_packed_attention_case(),
    "projection with wider values": make_packed_attention_case(
        columns=4 * D, qkv_hidden_sizes=[D, D, 2 * D]
    ),
    "projection with a present alone": make_packed_attention_case(
        outputs="y,present", unidirectional=1
    ),
    "projection with a bias": make_packed_attention_case(
        MASK[:, :S], added=make_random_array(1, N, S, S), scale=0.2
    ),
    "projection with an ignored mask": make_packed_attention_case(
        i32([0], [1]), mask_filter_value=LOWEST
    ),
    "projection with an empty past": make_packed_attention_case(
        past=STACKED[:, :, :, :0], unidirectional=1
    ),
    "projection with hidden rows": make_packed_attention_case(
        i32([0, 0, 1], [0, 0, 0]), unidirectional=1, mask_filter_value=LOWEST
    ),
    "projection with lengths out of range": make_packed_attention_case(i32(9, 2, -1, 1)),
    **{
        f"projection with {name}{', causal' * causal}": make_packed_attention_case(
            mask, STACKED, unidirectional=causal
        )
        for name, mask in MASKS.items()
        for causal in (0, 1)
    },
}


@name_cases(SIMPLE | ATTENTION)
@pytest.mark.parametrize("options", [[], ["--level", "0"]], ids=["default", "level 0"])
def test_fused_operator_is_raised(case, options):
    result = optimize(case.model, *options)
    assert result.count(RAISED) == 1
    assert_agree(case.model, result.model, case.feeds)
    assert optimize(result.model, *options).data == result.data


@name_cases(SIMPLE | ATTENTION)
@pytest.mark.parametrize("opset", [18, 24])
def test_fused_operator_is_lowered_to_standard_operators(case, opset):
    result = optimize(case.model, "--target", "onnx", "--opset", opset)
    assert {node.domain for node in result.model.graph.node} == {""}
    assert_agree(case.model, result.model, case.feeds)
    assert optimize(result.model).data == result.data


def test_raised_projection_keeps_node_name():
    graph = optimize(make_packed_attention_case().model, "--level", "0").model.graph
    assert [node.op_type for node in graph.node if node.name == "fused"] == ["MatMul"]


def test_large_packed_bias_is_split_at_compile_time():
    x = make_random_array(B, S, 512)
    case = Case("ms.MultiHeadAttention", x, x, x, make_weight(3 * 512), num_heads=8)
    result = optimize(case.model)
    assert result.ops == {"Add": 3, "MultiHeadAttention": 1}
    assert_agree(case.model, result.model, case.feeds)


def test_runtime_optimized_model_is_raised(tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved := tmp_path / "saved.onnx")
    ort.InferenceSession(FIXTURES / "gpt2-2023" / "model.onnx", options)
    result = optimize(saved)
    assert result.count(RAISED) > 0
    assert result.reasons(RAISED) == []
    pasts = {f"past_{layer}": make_random_array(2, B, 4, P, 16, seed=layer) for layer in range(2)}
    assert_agree(saved, result.model, {"input_ids": IDS.astype(np.int64), **pasts})


def test_gemm_fast_gelu_is_raised():
    # It has no CPU kernel, so the reference is FastGelu on the MatMul's result.
    w = make_weight(D, D)
    case = Case("ms.GemmFastGelu", X, w, BIAS)
    half = Case("ms.FastGelu", X @ numpy_helper.to_array(w), BIAS)
    assert_close(
        run_model(optimize(case.model).model, case.feeds), run_model(half.model, half.feeds)
    )


def make_standard_attention_case(
    operands=(Q, K, V), mask=None, past=(), opset=23, outputs=None, **attributes
):
    if operands[0].ndim == 3:
        attributes = {"q_num_heads": N, "kv_num_heads": N, **attributes}
    outputs = outputs or (CACHED if past else "y")
    return Case("Attention", *operands, mask, *past, outputs=outputs, opset=opset, **attributes)


GROUPED = (
    make_random_array(B, 6, S, H),
    *(make_random_array(B, N, S, H, seed=seed) for seed in (1, 2)),
)
KEPT = make_random_array(B, 1, S, P + S) > -0.5
FULLY_MASKED = KEPT & (np.arange(S) != 1)[:, None]
STANDARD = {
    "plain": make_standard_attention_case(),
    "causal": make_standard_attention_case(is_causal=1, scale=0.2),
    "causal with more keys": make_standard_attention_case(
        (make_random_array(B, N, S, H), *BY_HEAD), is_causal=1
    ),
    "causal with a past": make_standard_attention_case(mask=KEPT, past=PAST, is_causal=1),
    "present alone": make_standard_attention_case(outputs=CACHED),
    "grouped by head": make_standard_attention_case(GROUPED, KEPT, PAST),
    "grouped": make_standard_attention_case(
        (make_random_array(B, S, 6 * H), K, V), past=PAST, q_num_heads=6
    ),
    "wider values": make_standard_attention_case((Q, K, make_random_array(B, S, 2 * D))),
    "mask of two axes": make_standard_attention_case(mask=make_random_array(S, S)),
    "mask of three axes": make_standard_attention_case(mask=make_random_array(N, S, S)),
    "query that sees nothing": make_standard_attention_case(mask=FULLY_MASKED, past=PAST),
    "float mask that hides all": make_standard_attention_case(
        mask=np.where(FULLY_MASKED, 0, -np.inf).astype("f"), past=PAST
    ),
    "softcap": make_standard_attention_case(softcap=1.5),
    "whole mask in opset 24": make_standard_attention_case(mask=KEPT, past=PAST, opset=24),
}


@name_cases(STANDARD)
def test_standard_attention_is_fused_again(case):
    result = optimize(case.model)
    assert result.count(RAISED) == 1
    assert "Softmax" not in result.ops
    assert_agree(case.model, result.model, case.feeds)
    assert optimize(result.model).data == result.data


def test_short_mask_masks_remaining_keys():
    short = make_standard_attention_case(mask=KEPT[..., :5], past=PAST, opset=24)
    # ONNX Runtime takes whole masks only.
    whole = make_standard_attention_case(mask=KEPT & (np.arange(P + S) < 5), past=PAST, opset=24)
    assert_close(
        run_model(optimize(short.model).model, short.feeds), run_model(whole.model, whole.feeds)
    )


@pytest.mark.parametrize("options", [["--level", "0"], ["--target", "onnx"]])
def test_standard_attention_is_kept_without_faster_alternative(options):
    result = optimize(
        make_standard_attention_case(mask=make_random_array(B, 1, S, S), scale=0.2).model, *options
    )
    assert (result.count(RAISED), result.ops) == (0, {"Attention": 1})
    assert optimize(result.model).data == result.data


SKIPPED = {
    "a softcap and a mask": make_standard_attention_case(
        mask=make_random_array(B, N, S, S), softcap=1.5, is_causal=1
    ),
    "its mean or deviation is read": Case(
        "ms.SkipLayerNormalization", X, SKIP, GAMMA, outputs="y,mean"
    ),
    "mean or deviation": Case("SimplifiedLayerNormalization", X, GAMMA, outputs="y,deviation"),
    "skip input may be larger": Case("ms.SkipLayerNormalization", X[:1], SKIP, GAMMA),
    "batch is packed": make_rotary_case(X, POSITIONS, is_packed_batching=1),
    "not known to fit its heads": make_rotary_case(
        X, POSITIONS, num_heads=N, rotary_embedding_dim=H // 2
    ),
    "not a standard operator": make_gemm_case("ScaledTanh", alpha=1.0, beta=2.0),
    "may differ in number": make_multi_head_case(
        (make_random_array(B, 5, D), make_random_array(B, 5, D)), unidirectional=1
    ),
    "key input has a head axis": make_multi_head_case(BY_HEAD, outputs=CACHED),
    "past but no present": make_multi_head_case(past=PAST, outputs="y"),
    "its scores output is used": make_multi_head_case(past=PAST, outputs=CACHED + ",scores"),
    "are packed": make_multi_head_case((make_random_array(B, S, N, 2, H), None)),
    "rotary embeddings built in": make_packed_attention_case(do_rotary=1),
    "one, two or three axes": make_packed_attention_case(np.ones((B, 1, 8, 8), np.int32)),
    "writes into a cache": make_packed_attention_case(past=STACKED, past_present_share_buffer=1),
    "GroupQueryAttention": Case(
        "ms.GroupQueryAttention",
        *(Q, K, V, None, None, i32(2, 2), np.array(S, np.int32)),
        outputs=CACHED,
        num_heads=N,
        kv_num_heads=N,
    ),
    "scores output is used": make_standard_attention_case(outputs="y,,,scores"),
    "sliding window": make_standard_attention_case(opset=25, left_window_size=1),
    "not in float32": make_standard_attention_case(softmax_precision=onnx.TensorProto.DOUBLE),
    "reads a cache": make_standard_attention_case(
        past=(None, None, np.array([3, 2])), outputs="y", opset=24
    ),
}


@pytest.mark.parametrize(("reason", "case"), SKIPPED.items(), ids=SKIPPED.keys())
def test_unsupported_operator_is_skipped_with_reason(reason, case):
    result = optimize(case.model)
    assert (result.count(RAISED), result.ops) == (0, {case.op: 1})
    [given] = result.reasons(RAISED)
    assert reason in given


@pytest.mark.parametrize(
    "case",
    [
        Case("ms.BiasGelu"),
        Case("ms.SkipLayerNormalization", X, SKIP),
        Case("ms.EmbedLayerNormalization", IDS),
        Case("ms.RotaryEmbedding", X, POSITIONS, make_weight(4)),
        Case("ms.FusedMatMul", np.array(1, np.float32), X, transBatchA=1),
        Case("ms.MultiHeadAttention", Q, K, V, num_heads=0),
        Case("ms.MultiHeadAttention", Q, K, V, num_heads=5),
        make_packed_attention_case(qkv_hidden_sizes=[D, -1]),
        make_standard_attention_case(kv_num_heads=0),
        make_standard_attention_case(past=PAST[:1]),
    ],
    ids=lambda case: case.op,
)
def test_malformed_node_does_not_panic(case, tmp_path):
    onnx.save(case.model, tmp_path / "in.onnx")
    done = run_command("optimize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")
    assert done.returncode == 0, done.stderr
    assert case.op in [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]
