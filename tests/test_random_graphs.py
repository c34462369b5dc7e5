"""Differential tests. A long run: ONNXFORGE_GRAPHS=20000 pytest -n auto tests/test_random_graphs.py"""

import os

import numpy as np
import onnx
import pytest

import onnxforge
from random_graphs import build_model, generate_program
from support import create_session, is_misoptimized

GRAPHS = int(os.environ.get("ONNXFORGE_GRAPHS", 400))
SHARD_COUNT = 20
FLOAT_ERROR, INT8_ERROR = 1e-4, 0.25


def compute_error(actual, expected):
    """The relative error, with a floor of 0.1 per element since random graphs cancel to near 0."""
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    size = np.linalg.norm(expected[finite]) + 0.1 * np.sqrt(expected.size)
    return np.linalg.norm(actual[finite] - expected[finite]) / max(size, 1e-9)


def compute_max_error(runtime, feeds, expected):
    pairs = [
        zip(runtime.run(None, feed), e, strict=True)
        for feed, e in zip(feeds, expected, strict=True)
    ]
    return np.max(
        [compute_error(actual, reference) for pair in pairs for actual, reference in pair]
    )


def find_failure(seed, steps):
    """Describes the first rewrite of the program that fails or changes its outputs, if any."""
    model, feeds = build_model(seed, steps)
    reference = create_session(model)
    try:
        expected = [reference.run(None, feed) for feed in feeds]
    except Exception as failure:
        # The runtime's own shape inference can make it refuse a graph with a dilated pool.
        if "attempting to re-use buffer" in str(failure):
            return None
        raise
    if not all(np.isfinite(output).all() for outputs in expected for output in outputs):
        # Where the original gives NaN we may not, and later nodes may turn either into anything.
        feeds = [feed | {"mask": np.ones_like(feed["mask"])} for feed in feeds]
        expected = [reference.run(None, feed) for feed in feeds]
    source = build_model(seed, steps, has_stale_shapes=seed % 5 < 2)[0]
    loaded = onnxforge.load(source)
    opset_option = {"opset": 23} if seed % 2 else {}
    cases = [{"level": level, "target": "ort"} for level in (0, 1, 2)]
    cases += [{"level": level, "target": "onnx"} | opset_option for level in (0, 1, 2)]
    for options in [*cases, {"int8": True, "target": ["ort", "onnx"][seed % 3 == 0]}]:
        try:
            is_int8 = "int8" in options
            data = (loaded.quantize if is_int8 else loaded.optimize)(**options).to_bytes()
            if options == cases[1] and seed % 4 == 1:
                # Raises the lowered model again, and lowers it for another target.
                data = onnxforge.load(data).optimize(target="onnx", opset=23).to_bytes()
            result = onnx.load_from_string(data)
            if options["target"] == "onnx":
                onnx.checker.check_model(result)
            assert compute_max_error(create_session(result), feeds, expected) <= (
                INT8_ERROR if is_int8 else FLOAT_ERROR
            )
            if options == cases[2] and not any(is_misoptimized(source, feed) for feed in feeds):
                assert (
                    compute_max_error(create_session(result, True), feeds, expected) <= FLOAT_ERROR
                )
            if result.functions and not any(is_misoptimized(source, feed) for feed in feeds):
                kernels = onnxforge.create_session(data)
                assert compute_max_error(kernels, feeds, expected) <= INT8_ERROR
        except BaseException as failure:
            if isinstance(failure, KeyboardInterrupt):
                raise
            # An AveragePool with ceil_mode and count_include_pad has no equivalent in opset 23.
            if "averages the last window differently" in str(failure):
                continue
            return f"{options}: {failure!r}"
    return None


def shrink_program(seed, steps):
    for index in reversed(range(len(steps))):
        fewer = steps[:index] + steps[index + 1 :]
        steps = fewer if find_failure(seed, fewer) else steps
    return steps


@pytest.mark.parametrize("part", range(SHARD_COUNT))
def test_random_graph_results_match_at_every_level_and_target(part):
    for seed in range(part, GRAPHS, SHARD_COUNT):
        if find_failure(seed, generate_program(seed)):
            steps = shrink_program(seed, generate_program(seed))
            graph = onnx.printer.to_text(build_model(seed, steps)[0])
            pytest.fail(f"seed {seed}, {find_failure(seed, steps)}\n{graph[:6000]}")
