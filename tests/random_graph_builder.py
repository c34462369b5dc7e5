"""The builder that the steps of a random graph add nodes to."""

import random
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
LOWEST = float(np.finfo(np.float32).min)
# Attributes that became the second input, and the opset in which they did.
ATTRIBUTE_TO_INPUT_OPSETS = {"Squeeze": 13, "Unsqueeze": 13, "Split": 13, "ReduceSum": 13}


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple


class Builder:
    def __init__(self, opset, width):
        self.opset, self.width = opset, width
        self.nodes, self.weights, self.count = [], [], 0
        self.values = [Value("x", ("B", "S", width)), Value("y", ("B", "S", width))]
        self.rng = random.Random(0)

    def make_name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, array, dtype=np.float32):
        tensor = numpy_helper.from_array(np.asarray(array, dtype), self.make_name())
        if self.rng.random() < 0.3:
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.weights.append(tensor)
        return tensor.name

    def ints(self, *ints):
        return self.constant(ints, np.int64)

    def weight(self, *shape, scale=1.0, shift=0.0):
        # Few seeds, so that duplicate weights occur.
        values = np.random.default_rng(self.rng.randrange(4)).standard_normal(shape)
        return self.constant(values * scale + shift)

    def op(self, op, *inputs, outputs=1, **attributes):
        inputs = [
            self.constant(x) if isinstance(x, float) else getattr(x, "name", x) for x in inputs
        ]
        for moved in ("axes", "split"):
            if moved in attributes and self.opset >= ATTRIBUTE_TO_INPUT_OPSETS.get(op, 18):
                inputs.append(self.ints(*attributes.pop(moved)))
        if op in ("Add", "Mul") and self.rng.random() < 0.5:
            inputs.reverse()
        names = [self.make_name() for _ in range(outputs)]
        name = self.rng.choice(["", f"n{self.count}"])
        self.nodes.append(helper.make_node(op, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def register(self, name, shape):
        self.values.append(Value(name, tuple(shape)))
        return self.values[-1]

    def expose_sometimes(self, name, shape):
        """Occasionally makes an intermediate value of a pattern available to other consumers."""
        return self.register(name, shape).name if self.rng.random() < 0.06 else name

    def pick_value(self, predicate=lambda value: True):
        candidates = [value for value in self.values if predicate(value)]
        return self.rng.choice(candidates[-3:] if self.rng.random() < 0.7 else candidates)

    def pick_hidden_state(self):
        return self.pick_value(lambda value: value.shape == ("B", "S", self.width))

    def size(self, value, axis):
        full_shape = self.op("Shape", value)
        if self.rng.random() < 0.5:
            return self.op("Slice", full_shape, self.ints(axis), self.ints(axis + 1))
        return self.op(
            "Unsqueeze", self.op("Gather", full_shape, self.constant(axis, np.int64)), axes=[0]
        )

    def sizes(self, shape):
        source = self.pick_hidden_state()
        parts = [
            self.size(source, "BS".index(d)) if isinstance(d, str) else self.ints(d) for d in shape
        ]
        return self.op("Concat", *parts, axis=0)

    def perturb(self, matching, *near_misses):
        return self.rng.choice(near_misses) if self.rng.random() < 0.15 else matching

    def linear(self, x, rows, columns):
        if self.rng.random() < 0.3:
            weight = self.op("Transpose", self.weight(columns, rows, scale=rows**-0.5))
        else:
            weight = self.weight(rows, columns, scale=rows**-0.5)
        y = self.op("MatMul", x, weight)
        return self.op("Add", y, self.weight(columns, scale=0.1)) if self.rng.random() < 0.6 else y
