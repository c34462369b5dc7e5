"""ONNX's own test cases for single operators: loading, inference, folding and optimizing."""

import fcntl
import os
import pickle
import re
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import support

COPY = Path(support.BINARY).parent / "examples" / "copy"
# The expected values need more precision than these graphs have, so compare with the runtime.
INSUFFICIENT_PRECISION = re.compile("test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$")


@dataclass
class Case:
    name: str
    data: bytes
    inputs: list
    outputs: list
    rtol: float
    atol: float

    def model(self):
        return onnx.load_from_string(self.data)


def as_array(value):
    if isinstance(value, list):
        return [as_array(element) for element in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def generate_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    for case in collected:
        inputs, outputs = (as_array(list(values)) for values in case.data_sets[0])
        yield case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Generating them is slow, so parallel workers share one file."""
    directory = tmp_path_factory.getbasetemp()
    path = (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / "node-cases"
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        data = file.read()
        if not data:
            data = pickle.dumps(list(generate_cases()))
            file.write(data)
    return [Case(*fields) for fields in pickle.loads(data)]


def check_all(cases, check, at_least):
    """`check` returns whether the case applies to it, and `at_least` cases must apply."""
    failures, checked = [], 0
    for case in cases:
        try:
            checked += bool(check(case))
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    print(f"{checked} of {len(cases)} cases checked")
    assert not failures, "\n".join([f"{len(failures)} cases failed", *failures])
    assert checked >= at_least


def remove_output_types(model):
    for output in model.graph.output:
        output.ClearField("type")
    del model.graph.value_info[:]
    return model


def canonicalize_graph(graph):
    """The graph without what a writer may choose: how tensors are encoded, and empty fields."""
    for inner in support.list_graphs(graph):
        attributes = [attribute for node in inner.node for attribute in node.attribute]
        for tensor in [*inner.initializer, *(a.t for a in attributes if a.HasField("t"))]:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
        for node in inner.node:
            for field in ("name", "domain", "overload"):
                if not getattr(node, field):
                    node.ClearField(field)
        inner.initializer.sort(key=lambda tensor: tensor.name)
        inner.value_info.sort(key=lambda info: info.name)


def assert_type_holds(type_proto, value, symbols):
    kind = type_proto.WhichOneof("value")
    assert kind, "no type"
    if kind == "optional_type":
        if value is not None:
            assert_type_holds(type_proto.optional_type.elem_type, value, symbols)
    elif kind == "sequence_type":
        assert isinstance(value, list)
        for element in value:
            assert_type_holds(type_proto.sequence_type.elem_type, element, symbols)
    else:
        tensor = type_proto.tensor_type
        is_string = value.dtype.kind in "OU"
        dtype = TensorProto.STRING if is_string else helper.np_dtype_to_tensor_dtype(value.dtype)
        assert tensor.elem_type == dtype, f"type {tensor.elem_type}, not {dtype}"
        if tensor.HasField("shape"):
            assert len(tensor.shape.dim) == value.ndim, f"{tensor.shape} is not {value.shape}"
            for dim, size in zip(tensor.shape.dim, value.shape, strict=True):
                if dim.HasField("dim_value"):
                    assert dim.dim_value == size, f"{tensor.shape} is not {value.shape}"
                elif dim.dim_param:
                    assert symbols.setdefault(dim.dim_param, size) == size, dim.dim_param


def get_fixed_shape(type_proto):
    while (kind := type_proto.WhichOneof("value")) in ("optional_type", "sequence_type"):
        type_proto = getattr(type_proto, kind).elem_type
    shape = type_proto.tensor_type.shape
    is_full = all(dim.HasField("dim_value") for dim in shape.dim)
    has_shape = type_proto.tensor_type.HasField("shape")
    return tuple(dim.dim_value for dim in shape.dim) if has_shape and is_full else None


def assert_types_inferred(case, model):
    actual = support.optimize(remove_output_types(model), "--passes", "").model
    reference = onnx.shape_inference.infer_shapes(model)
    # Exporters write 0 for "any", so we take no shape from it. Constant inputs cover those cases.
    is_exempt = any(0 in (get_fixed_shape(info.type) or ()) for info in model.graph.input)
    # ONNX Runtime and the specification give a dilated SAME pool different lengths, so we infer none.
    is_exempt |= "pool" in case.name and "dilations_same" in case.name
    symbols = {}
    for own, other, value in zip(
        actual.graph.output, reference.graph.output, case.outputs, strict=True
    ):
        assert_type_holds(own.type, value, symbols)
        if (
            not is_exempt
            and isinstance(value, np.ndarray)
            and get_fixed_shape(other.type) == value.shape
        ):
            assert get_fixed_shape(own.type) == value.shape, f"{own.name} lacks its full shape"


def with_constant_inputs(case):
    model = case.model()
    others = []
    for info, value in zip(model.graph.input, case.inputs, strict=True):
        if isinstance(value, np.ndarray) and info.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
        else:
            others.append(info)
    del model.graph.input[:]
    model.graph.input.extend(others)
    model.ir_version = max(model.ir_version, 4)
    return model


def run_case(case, model):
    names = (info.name for info in model.graph.input)
    return support.run_model(model, dict(zip(names, case.inputs, strict=True)))


def assert_expected(case, actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_expected(case, *pair)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OU":
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            wide = [array.astype(np.complex128) for array in (actual, expected)]
            np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)


def test_save_round_trips_every_case(cases, tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    assert COPY.exists(), "build it with `cargo build --examples`"

    def check(case):
        source.write_bytes(case.data)
        done = subprocess.run([COPY, source, target], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        before, after = case.model(), onnx.load(target)
        canonicalize_graph(before.graph)
        canonicalize_graph(after.graph)
        assert before == after
        return True

    check_all(cases, check, at_least=len(cases))


@pytest.mark.parametrize("prepare", [Case.model, with_constant_inputs])
def test_inferred_types_are_correct_and_as_complete_as_onnx(cases, prepare):
    def check(case):
        assert_types_inferred(case, prepare(case))
        return True

    check_all(cases, check, at_least=len(cases))


def test_constant_folding_gives_expected_outputs(cases):
    def check(case):
        model = remove_output_types(with_constant_inputs(case))
        graph = support.optimize(model, "--level", "0").model.graph
        constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in constants:
                constants[node.output[0]] = constants[node.input[0]]
        outputs = (
            run_case(case, case.model())
            if INSUFFICIENT_PRECISION.match(case.name)
            else case.outputs
        )
        pairs = zip(graph.output, outputs, strict=True)
        folded = [(constants[info.name], value) for info, value in pairs if info.name in constants]
        for tensor, expected in folded:
            assert_expected(case, numpy_helper.to_array(tensor), expected)
        return folded

    check_all(cases, check, at_least=800)


def test_optimize_preserves_expected_outputs(cases):
    def check(case):
        model = case.model()
        try:
            assert_expected(case, run_case(case, model), case.outputs)
        except Exception:
            return False
        assert_expected(case, run_case(case, support.optimize(model).model), case.outputs)
        return True

    check_all(cases, check, at_least=1600)
