"""Graphs of unusual structure: subgraphs, functions, names, versions and limits."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support import (
    FIXTURES,
    assert_agree,
    list_nodes,
    make_random_array,
    optimize,
    parse_model,
    quantize,
    run_command,
)

X = {"x": make_random_array(2, 4)}
BOTH_BRANCH_FEEDS = [X | {"c": np.array(choice)} for choice in (True, False)]
T = "float[B,4]"


def get_refusal_message(tmp_path, model, verb="optimize", *options):
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    done = run_command(verb, tmp_path / "m.onnx", *options)
    assert (done.returncode, done.stderr.count("\n"), len(list(tmp_path.iterdir()))) == (2, 1, 1), (
        done.stderr
    )
    return done.stderr


def assert_optimized_agrees(model, *feeds):
    result = optimize(model)
    onnx.checker.check_model(optimize(model, "--target", "onnx").model)
    assert_agree(model, result.model, *feeds)
    assert [output.name for output in result.model.graph.output] == [
        output.name for output in model.graph.output
    ]
    return result


def test_branches_may_return_outer_values_and_reuse_names():
    then = f"t() => ({T} r, {T} s, float[4] k) {{ r = Identity(a) s = Identity(a) k = Neg(w) }}"
    otherwise = f"e() => ({T} r, {T} s, float[4] k) {{ n = Add(only_here, w) r = Identity(n) s = Identity(x) k = Identity(w) }}"
    body = f"a = Relu(x) only_here = Exp(x) p, q, y = If(c) <then_branch = {then}, else_branch = {otherwise}>"
    assert_optimized_agrees(
        parse_model(
            f"g({T} x, bool c) => ({T} p, {T} q, float[4] y) {{ {body} }}", w=make_random_array(4)
        ),
        *BOTH_BRANCH_FEEDS,
    )


def test_hoisted_branch_names_do_not_collide():
    def branch(op):
        inner = f"() => ({T} r) {{ n = {op}(x) r = Add(n, n) }}"
        return f"If(yes) <then_branch = t{inner}, else_branch = e{inner}>"

    model = parse_model(
        f"g({T} x) => ({T} y) {{ a = {branch('Relu')} b = {branch('Exp')} y = Mul(a, b) }}",
        yes=True,
    )
    assert "If" not in assert_optimized_agrees(model, X).ops


def test_branch_constraints_do_not_apply_to_sibling():
    then = "t() => (int64[1] r) { j = Concat<axis=1>(x, z) s = Shape<end=1>(j) r = Identity(s) }"
    otherwise = "e() => (int64[1] r) { r = Shape<end=1>(z) }"
    model = parse_model(
        f"g({T} x, {T} z, bool c) => (int64[1] y) {{ y = If(c) <then_branch = {then}, else_branch = {otherwise}> }}"
    )
    assert_optimized_agrees(
        model,
        BOTH_BRANCH_FEEDS[0] | {"z": make_random_array(2, 4)},
        BOTH_BRANCH_FEEDS[1] | {"z": make_random_array(0, 4)},
    )


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_loop_body_is_fused_and_quantized(op):
    step = "p = MatMul(h, w) s = Sigmoid(p) next = Mul(p, s)"
    loop = {
        "Loop": f"y = Loop(n, yes, x) <body = b(int64 i, bool c, float[B,64] h) => (bool d, float[B,64] next) {{ d = Identity(c) {step} }}>",
        "Scan": f"y = Scan(x, steps) <num_scan_inputs=1, body = b(float[B,64] h, float t) => (float[B,64] next) {{ {step} }}>",
    }[op]
    model = parse_model(
        f"g(float[B,64] x) => (float[B,64] y) {{ {loop} }}",
        w=make_random_array(64, 64) / 8,
        n=2,
        yes=True,
        steps=make_random_array(2),
    )
    assert assert_optimized_agrees(model, {"x": make_random_array(3, 64)}).ops["QuickGelu"] == 1
    assert_agree(model, quantize(model).model, {"x": make_random_array(3, 64)}, tolerance=0.03)


FUNCTIONS = f"""g({T} x) => ({T} y) {{ a = custom.Outer<slope=0.25>(x) y = custom.Inner(a) }}
<domain: "custom", opset_import: ["": 13, "custom": 1]>
Outer<slope>(v) => (r) {{ t = custom.Inner<k: float = @slope>(v) r = ReduceMean<axes=[0]>(t) }}
<domain: "custom", opset_import: ["": 13]>
Inner<k: float = 3.0>(v) => (r) {{ t = Neg(v) r = LeakyRelu<alpha: float = @k>(t) }}"""


def test_nested_functions_are_inlined_with_their_attributes():
    result = assert_optimized_agrees(parse_model(FUNCTIONS, 13), X)
    assert not result.model.functions and result.count("function calls inlined") == 3


def test_outputs_may_alias_inputs_constants_and_outputs():
    body = "a = Identity(x) k = Identity(w) r = Relu(x) b = Identity(r) c = Identity(r)"
    assert_optimized_agrees(
        parse_model(
            f"g({T} x) => ({T} x, {T} a, float[4] k, float[4] w, {T} b, {T} c) {{ {body} }}",
            w=make_random_array(4),
        ),
        X,
    )


def test_unsorted_nodes_and_conflicting_names_are_accepted():
    model = parse_model(
        f"g({T} _v0) => ({T} _v1) {{ s = Sigmoid(_v0) _v2 = Mul(_v0, s) t = Transpose(_v2) u = Exp(t) _v1 = Transpose(u) }}"
    )
    reference = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = "same"
    once = optimize(model)
    assert_agree(reference, once.model, {"_v0": make_random_array(2, 4)})
    assert_agree(reference, optimize(once.model).model, {"_v0": make_random_array(2, 4)})


def test_metadata_and_unknown_operators_are_preserved():
    model = parse_model(
        f'g({T} x) => ({T} y) {{ a = custom.Mystery<mode="a", k=[1,2]>(x) b = Identity(a) y = Add(b, x) }}'
    )
    model.doc_string = model.graph.doc_string = model.graph.node[0].doc_string = model.graph.input[
        0
    ].doc_string = "kept"
    model.producer_name, model.model_version = "someone", 7
    helper.set_model_props(model, {"licence": "MIT"})
    result = optimize(model).model
    assert result.graph.node[0] == model.graph.node[0] and result.graph.input == model.graph.input
    assert (
        result.doc_string,
        result.graph.doc_string,
        result.producer_name,
        result.model_version,
    ) == ("kept", "kept", "someone", 7)
    assert model.metadata_props[0] in result.metadata_props


@pytest.mark.parametrize("declared", [-1, 0])
def test_non_positive_dim_value_is_dynamic(declared):
    model = parse_model(f"g({T} x) => (int64[2] y) {{ y = Shape(x) }}")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = declared
    assert optimize(model).ops["Shape"] == 1


def test_stale_value_info_and_unknown_ranks_are_accepted():
    model = parse_model(
        f"g({T} x, float[] z) => (int64[2] y, float[] o) {{ a = Relu(x) y = Shape(a) b = Identity(z) o = Neg(b) }}"
    )
    reference = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [7, 4]))
    result = optimize(model)
    assert "Identity" not in result.ops
    assert_agree(reference, result.model, X | {"z": make_random_array(3)})


def test_default_domain_may_be_repeated_or_named_ai_onnx():
    model = parse_model(f"g({T} x) => ({T} y) {{ a = Identity(x) y = Relu(a) }}", 13)
    model.opset_import.append(helper.make_opsetid("ai.onnx", 13))
    model.graph.node[0].domain = "ai.onnx"
    result = optimize(model)
    assert list(result.ops) == ["Relu"] and [
        o.version for o in result.model.opset_import if o.domain == ""
    ] == [18]


@pytest.mark.parametrize(
    ("ir", "opset", "cause"), [(99, 18, "IR version is 99"), (10, 99, "opset is 99")]
)
def test_unsupported_version_is_refused_but_inspectable(tmp_path, ir, opset, cause):
    model = parse_model(f"g({T} x) => ({T} y) {{ y = Relu(x) }}", opset)
    model.ir_version = ir
    assert cause in get_refusal_message(tmp_path, model)
    assert (
        json.loads(run_command("inspect", tmp_path / "m.onnx", "--json").stdout)[
            "oldest_onnxruntime"
        ]
        is None
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x, ghost)", '"ghost"'),
        ("a = Relu(x)", '"y" is never computed'),
        ("y = Relu(x) y = Exp(x)", '"y" is defined twice'),
    ],
)
def test_invalid_graph_error_names_cause(tmp_path, body, cause):
    assert cause in get_refusal_message(tmp_path, parse_model(f"g({T} x) => ({T} y) {{ {body} }}"))


def test_deep_nesting_is_refused(tmp_path):
    model = parse_model(f"g({T} x, bool c) => ({T} y) {{ y = Relu(x) }}")
    graph = model.graph
    for _ in range(40):
        graph = (
            graph.node.add(op_type="If", input=["c"]).attribute.add(name="then_branch", type=5).g
        )
    assert "more than 30 deep" in get_refusal_message(tmp_path, model)


@pytest.mark.parametrize(
    ("callee", "cause"), [(lambda i: 0, "recursive"), (lambda i: i + 1, "expand to more")]
)
def test_recursive_and_oversized_functions_are_refused(tmp_path, callee, cause):
    header = '<domain: "custom", opset_import: ["": 18, "custom": 1]>'
    functions = [
        f"{header} F{i}(v) => (r) {{ t = custom.F{callee(i)}(v) r = custom.F{callee(i)}(t) }}"
        for i in range(25)
    ]
    assert cause in get_refusal_message(
        tmp_path, parse_model(f"g({T} x) => ({T} y) {{ y = custom.F0(x) }} " + " ".join(functions))
    )


def test_long_chain_does_not_overflow_stack():
    model = parse_model(f"g({T} v0) => ({T} v50000) {{ }}")
    model.graph.node.extend(
        helper.make_node(["Neg", "Relu"][i % 2], [f"v{i}"], [f"v{i + 1}"]) for i in range(50_000)
    )
    assert len(list_nodes(optimize(model).model)) == 50_000


def test_onnx_target_refuses_unraised_runtime_operators(tmp_path):
    model = quantize(FIXTURES / "gpt2/model.onnx", "--int4", "--block-size", "16").model
    assert "MatMulNBits" in get_refusal_message(tmp_path, model, "optimize", "--target", "onnx")


MARKUP_NAME = '<script>alert("x")</script>\x1b[2J\n\u202e'


def test_model_names_are_escaped_in_reports(tmp_path):
    model = parse_model(
        "g(float[B,64] x) => (float[B,B] y) { a = MatMul(x, w) t = Transpose(a) y = MatMul(a, t) }",
        w=make_random_array(64, 64),
    )
    for index, node in enumerate(model.graph.node):
        node.name = MARKUP_NAME + str(index)
    model.graph.output[0].name = model.graph.node[2].output[0] = MARKUP_NAME
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = model.producer_name = MARKUP_NAME
    onnx.save(model, tmp_path / "m.onnx")
    shown = run_command(
        "quantize", tmp_path / "m.onnx", "-v", "--verify", "--report", tmp_path / "r.html"
    ).stdout
    shown += run_command("inspect", tmp_path / "m.onnx").stdout
    assert shown.count("alert") >= 3 and not set("\x1b\u202e") & set(shown)
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page
    assert quantize(model).report["left"][0]["names"] == [MARKUP_NAME + "2"]
