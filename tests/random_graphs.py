"""Seeded, valid random graphs, with many fusion patterns and near misses.

A program is a list of (step, seed). Each step picks its operands from whatever exists by then, so any
sublist is a program too, which is how a failure shrinks.
"""

import random

import numpy as np
from onnx import helper

from random_graph_builder import BOOL, FLOAT, INT64, Builder
from random_graph_steps import STEPS


def generate_program(seed):
    rng = random.Random(seed)
    return [(rng.choice(STEPS), rng.getrandbits(32)) for _ in range(rng.randint(2, 9))]


def declare_stale_shapes(graph, values, traced_sizes, rng):
    """Declares some outputs and values with the sizes of another run, as a tracing exporter does."""
    outputs = {output.name: output for output in graph.output}
    for value in values:
        shape = [traced_sizes.get(size, size) for size in value.shape]
        info = helper.make_tensor_value_info(value.name, FLOAT, shape)
        if rng.random() < 0.5:
            continue
        if value.name in outputs:
            outputs[value.name].CopyFrom(info)
        else:
            graph.value_info.append(info)


def build_model(seed, steps, has_stale_shapes=False):
    """The model, and two sets of inputs. Stale shapes change neither the nodes nor the inputs."""
    rng = random.Random(-seed)
    b = Builder(rng.choice([11, 12, 13, 14, 17, 18, 20, 21, 23]), rng.choice([8, 8, 64]))
    for step, own_seed in steps:
        b.rng = random.Random(own_seed)
        step(b)
    consumed = {name for node in b.nodes for name in node.input}
    returned = [
        v for v in b.values[2:] if v.name not in consumed or rng.random() < 0.15
    ] or b.values[:1]
    # Sizes of 8 make square shapes, on which a wrong fusion still runs.
    sizes = [(rng.choice([1, 2, 8]), rng.choice([1, 3, 8])) for _ in range(2)]
    is_dynamic = rng.random() < 0.75
    tokens = ["batch", "sequence"] if is_dynamic else list(sizes[0])
    kinds = {"x": FLOAT, "y": FLOAT, "ids": INT64, "mask": INT64}
    inputs = [
        helper.make_tensor_value_info(n, k, tokens + [b.width] * (k == FLOAT))
        for n, k in kinds.items()
    ]
    inputs.append(helper.make_tensor_value_info("flag", BOOL, []))
    outputs = [
        helper.make_tensor_value_info(v.name, FLOAT, [None] * len(v.shape)) for v in returned
    ]
    graph = helper.make_graph(b.nodes, "random", inputs, outputs, b.weights)
    if has_stale_shapes:
        traced_sizes = {"B": rng.choice([1, 2]), "S": rng.choice([1, 3, 5])}
        declare_stale_shapes(graph, b.values[2:], traced_sizes, rng)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", b.opset)], ir_version=10
    )

    generator, feeds = np.random.default_rng(seed), []
    for index, shape in enumerate(sizes if is_dynamic else [sizes[0]] * 2):
        feed = {name: generator.standard_normal((*shape, b.width), np.float32) for name in "xy"}
        feed |= {"ids": generator.integers(0, 64, shape), "flag": np.array(index == 0)}
        feeds.append(feed | {"mask": (generator.random(shape) < 0.7).astype(np.int64)})
    return model, feeds
