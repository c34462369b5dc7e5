"""Attention on an encoder's cache reads it in place, while a batch of 1 still broadcasts."""

import itertools

import pytest
from onnx import helper

from support import (
    assert_agree,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    relative_error,
    run_model,
)

pytestmark = pytest.mark.every_runtime

CONSTANTS = {"wq": make_random_array(64, 64) / 8, "four": [0, 0, 4, 16], "wide": [0, 0, 64]}
BATCHES = list(itertools.product([1, 3], repeat=3))


def make_cross_attention(keys="k = Identity(past_k)", scores="a = Identity(s)"):
    inputs = "float[B,S,64] x, float[K,4,T,16] past_k, float[V,4,T,16] past_v, bool[T] m"
    body = f"""
        p = MatMul(x, wq) r = Reshape(p, four) q = Transpose<perm=[0,2,1,3]>(r) {keys}
        t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) {scores} w = Softmax(a)
        h = MatMul(w, past_v) u = Transpose<perm=[0,2,1,3]>(h) y = Reshape(u, wide)"""
    return parse_model(f"g({inputs}) => (float[C,S,64] y) {{ {body} }}", **CONSTANTS)


def make_cache_feeds(queries, keys, values):
    caches = {
        "past_k": make_random_array(keys, 4, 7, 16) / 4,
        "past_v": make_random_array(values, 4, 7, 16, seed=1),
    }
    return caches | {"x": make_random_array(queries, 2, 64), "m": make_random_array(7) > 0}


def list_then_branch_nodes(graph):
    """The nodes that run when each If's condition holds."""
    for node in graph.node:
        if node.op_type == "If":
            yield from list_then_branch_nodes(helper.get_node_attr_value(node, "then_branch"))
        else:
            yield node


def find_copied_caches(model):
    expanded = {
        node.input[0] for node in list_then_branch_nodes(model.graph) if node.op_type == "Expand"
    }
    return expanded & {"past_k", "past_v"}


@pytest.mark.parametrize(("options", "ifs"), [([], 1), (["--target", "onnx"], 0)])
def test_cache_is_copied_only_if_batch_broadcasts(options, ifs):
    result = optimize(make_cross_attention(), *options)
    assert result.ops["If"] == ifs and not find_copied_caches(result.model)
    assert_agree(
        make_cross_attention(), result.model, *(make_cache_feeds(*sizes) for sizes in BATCHES)
    )
    assert optimize(result.model).data == result.data


@pytest.mark.parametrize("sizes", BATCHES)
def test_cache_is_not_copied_inside_empty_input_guard(sizes):
    model, feeds = (
        make_cross_attention(scores="b = Cast<to=1>(m) a = Add(s, b)"),
        make_cache_feeds(*sizes),
    )
    result = quantize(model)
    assert (result.ops["If"], result.ops["Attention"]) == (3, 2)
    assert not find_copied_caches(result.model)
    assert (
        relative_error(run_model(result.model, feeds, True)[0], run_model(model, feeds)[0]) < 0.02
    )
    assert optimize(result.model).data == quantize(optimize(model).model).data == result.data


def test_computed_keys_are_expanded_in_both_branches():
    model = make_cross_attention(keys="k = Tanh(past_k)")
    result = optimize(model)
    (keys,) = [node.output[0] for node in result.model.graph.node if node.op_type == "Tanh"]
    consumers = [node.op_type for node in result.model.graph.node if keys in node.input]
    assert "Expand" in consumers and not find_copied_caches(result.model)
    assert_agree(model, result.model, *(make_cache_feeds(*sizes) for sizes in BATCHES))


def test_fixed_batch_needs_no_if():
    result = optimize(make_cross_attention(), "--dim", "B=3", "--dim", "K=3", "--dim", "V=3")
    assert not {"If", "Expand"} & set(result.ops)
