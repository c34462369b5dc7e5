"""The steps of a random graph, each of which adds one pattern of nodes."""

import math

import numpy as np
from onnx import TensorProto, helper

from random_graph_builder import BOOL, FLOAT, INT64, LOWEST, Value


def add_unary(b):
    x = b.pick_value()
    b.register(
        b.op(b.rng.choice(["Tanh", "Relu", "Neg", "Abs", "Sigmoid", "Identity", "Sin"]), x), x.shape
    )


def add_binary(b):
    x = b.pick_value()
    tail = [
        size if isinstance(size, int) else 1
        for size in x.shape[b.rng.randrange(len(x.shape) + 1) :]
    ]
    others = [0.0, 1.0, 0.5, b.weight(*tail), b.pick_value(lambda value: value.shape == x.shape)]
    operands = b.rng.sample([x, b.rng.choice(others)], 2)
    b.register(b.op("Tanh", b.op(b.rng.choice(["Add", "Mul", "Sub", "Max"]), *operands)), x.shape)


def add_transpose(b):
    x = b.pick_value(lambda value: value.shape)
    perm = b.rng.sample(range(len(x.shape)), len(x.shape))
    b.register(b.op("Transpose", x, perm=perm), [x.shape[axis] for axis in perm])


def add_reshape(b):
    x = b.pick_value(lambda value: 0 < len(value.shape) < 5)
    shape, axis = list(x.shape), b.rng.randrange(len(x.shape))
    size, after = shape[axis], shape[axis + 1 : axis + 2]
    if isinstance(size, int) and after and isinstance(after[0], int) and b.rng.random() < 0.5:
        shape[axis : axis + 2] = [size * after[0]]
    elif isinstance(size, int) and size % 2 == 0:
        shape[axis : axis + 1] = b.rng.sample([2, size // 2], 2)
    else:
        b.rng.shuffle(shape)
    target = list(shape)
    if b.rng.random() < 0.5:
        target[b.rng.randrange(len(target))] = -1
    same = [index < len(x.shape) and x.shape[index] == own for index, own in enumerate(target)]
    target = [
        0 if is_same and b.rng.random() < 0.5 else own
        for own, is_same in zip(target, same, strict=True)
    ]
    b.register(b.op("Reshape", x, b.sizes(target)), shape)


def add_unit_axis(b):
    x = b.pick_value(lambda value: len(value.shape) < 5)
    if 1 in x.shape and b.rng.random() < 0.6:
        axis = x.shape.index(1)
        b.register(b.op("Squeeze", x, axes=[axis]), x.shape[:axis] + x.shape[axis + 1 :])
        return
    axis = b.rng.randrange(len(x.shape) + 1)
    shape = [*x.shape[:axis], 1, *x.shape[axis:]]
    y = b.op("Unsqueeze", x, axes=[axis - b.rng.choice([0, len(shape)])])
    if b.rng.random() < 0.4:
        shape[axis] = b.rng.choice([2, "S"])
        y = b.op(
            "Expand",
            y,
            b.sizes(
                [
                    size if b.rng.random() < 0.5 or index == axis else 1
                    for index, size in enumerate(shape)
                ]
            ),
        )
    b.register(y, shape)


def add_slice(b):
    x = b.pick_value(lambda value: value.shape)
    axis, shape = b.rng.randrange(len(x.shape)), list(x.shape)
    start, end, step = b.rng.choice([(0, 2**63 - 1, 1), (-1, -(2**63), -1)])
    if isinstance(shape[axis], int) and shape[axis] > 1:
        size = shape[axis]
        start, end, step = b.rng.choice(
            [(start, end, step), (1, size + 3, 1), (0, -1, 2), (-2, size, 1)]
        )
        shape[axis] = len(range(size)[start:end:step])
    b.register(b.op("Slice", x, b.ints(start), b.ints(end), b.ints(axis), b.ints(step)), shape)


def add_concat(b):
    x = b.pick_value(
        lambda value: value.shape and isinstance(value.shape[-1], int) and value.shape[-1] < 99
    )
    parts = [
        x,
        *(b.pick_value(lambda value: value.shape == x.shape) for _ in range(b.rng.randrange(3))),
    ]
    y = b.register(b.op("Concat", *parts, axis=-1), [*x.shape[:-1], x.shape[-1] * len(parts)])
    if y.shape[-1] > 1 and b.rng.random() < 0.4:
        lengths = [1, y.shape[-1] - 1]
        for name, length in zip(
            b.op("Split", y, outputs=2, axis=-1, split=lengths), lengths, strict=True
        ):
            b.register(name, [*x.shape[:-1], length])


def add_casts(b):
    x = b.pick_value()
    # Only a graph input may be rounded: on a computed value, any noise could change the result.
    narrow = [TensorProto.FLOAT16, TensorProto.INT32, BOOL] if x.name in "xy" else []
    middle = b.op("Cast", x, to=b.rng.choice([FLOAT, TensorProto.DOUBLE, *narrow]))
    # ONNX Runtime loses the result of two Casts if a subgraph reads it directly.
    b.register(b.op("Neg", b.op("Cast", middle, to=FLOAT)), x.shape)


def add_reduction(b):
    x = b.pick_value(lambda value: value.shape)
    axis, keeps = b.rng.randrange(len(x.shape)), b.rng.randrange(2)
    if b.rng.random() < 0.4:
        b.register(b.op("Softmax", x, axis=axis), x.shape)
        return
    y = b.op(b.rng.choice(["ReduceMean", "ReduceMax"]), x, axes=[axis], keepdims=keeps)
    b.register(y, [*x.shape[:axis], *[1] * keeps, *x.shape[axis + 1 :]])


def add_shape_arithmetic(b):
    x = b.pick_value(lambda value: value.shape)
    size = b.size(x, b.rng.randrange(len(x.shape)))
    for _ in range(b.rng.randrange(4)):
        op = b.rng.choice(["Add", "Sub", "Mul", "Div", "Mod"])
        is_division = op in ("Div", "Mod")
        others = [
            b.ints(b.rng.choice([2, 3, -2])),
            b.size(b.pick_hidden_state(), b.rng.randrange(3)),
        ]
        size = b.op(
            op,
            *(
                [size, b.rng.choice(others)]
                if is_division
                else b.rng.sample([size, b.rng.choice(others)], 2)
            ),
        )
    if b.rng.random() < 0.5:
        bounds = b.rng.choice([(size, b.ints(2**63 - 1)), (b.ints(0), size)])
        size = b.size(b.op("Slice", b.pick_hidden_state(), *bounds, b.ints(1)), 1)
    b.register(b.op("Sin", b.op("Cast", size, to=FLOAT)), [1])


def add_linear(b):
    x, width = b.pick_hidden_state(), b.width
    if b.rng.random() < 0.6:
        b.register(b.linear(x, width, width), x.shape)
        return
    flat, is_transposed = b.op("Reshape", x, b.ints(-1, width)), b.rng.randrange(2)
    flat = b.op("Transpose", flat) if is_transposed else flat
    bias = b.weight(*b.rng.choice([(width,), (width,), (1, width), (1,), ()]))
    factors = {"alpha": b.perturb(1.0, 0.5), "beta": b.perturb(1.0, 0.0, 2.0)}
    weight = b.weight(width, width, scale=width**-0.5)
    y = b.op("Gemm", flat, weight, bias, transA=is_transposed, transB=b.rng.randrange(2), **factors)
    shape = b.perturb(x.shape, ("S", "B", width))
    b.register(b.op("Reshape", y, b.sizes(shape)), shape)


def add_embedding(b):
    b.register(b.op("Gather", b.weight(64, b.width), "ids"), ("B", "S", b.width))


def add_norm(b):
    x, is_centered = b.pick_hidden_state(), b.rng.random() < 0.5
    x = Value(b.op("Add", x, b.weight(b.width)), x.shape)
    axes = b.perturb([-1], [1, 2], [2])
    deviation = x.name
    if is_centered:
        deviation = b.expose_sometimes(
            b.op("Sub", x, b.op("ReduceMean", x, axes=b.perturb(axes, [0, 2]))), x.shape
        )
    square = b.rng.choice([("Pow", deviation, 2.0), ("Mul", deviation, deviation)])
    square = b.perturb(square, ("Abs", deviation))
    variance = b.op("ReduceMean", b.expose_sometimes(b.op(*square), x.shape), axes=axes)
    root = b.op("Sqrt", b.op("Add", variance, b.rng.choice([1e-5, 1e-2, 0.5])))
    variant = b.rng.randrange(3)
    if variant == 0:
        y = b.op("Div", deviation, root)
    else:
        y = b.op(
            "Mul",
            deviation,
            b.op("Reciprocal", root) if variant == 1 else b.op("Div", b.perturb(1.0, 2.0), root),
        )
    for op in b.perturb(["Mul", "Add"], ["Add", "Mul"], ["Mul"], ["Add"], []):
        shape = b.perturb((b.width,), (1, 1, b.width), (1,), ())
        y = b.op(
            op,
            b.expose_sometimes(y, x.shape),
            b.weight(*shape, scale=0.2, shift=1.0 * (op == "Mul")),
        )
    b.register(y, x.shape)


def add_activation(b):
    x, kind = b.pick_value(), b.rng.choice(["Erf", "Tanh", "Sigmoid"])
    other = b.perturb(x, b.pick_value(lambda value: value.shape == x.shape))
    if kind == "Sigmoid":
        argument = b.rng.choice([other, b.op("Mul", other, b.rng.choice([1.702, -0.5]))])
        b.register(b.op("Mul", x, b.expose_sometimes(b.op(kind, argument), x.shape)), x.shape)
        return
    if kind == "Erf":
        argument = b.rng.choice(
            [("Div", other, b.perturb(math.sqrt(2), 1.4)), ("Mul", other, math.sqrt(0.5))]
        )
    else:
        cube = b.rng.choice([("Pow", x, b.perturb(3.0, 2.0)), ("Mul", x, b.op("Mul", x, other))])
        inner = b.op("Add", x, b.op("Mul", b.op(*cube), b.perturb(0.044715, 0.05)))
        argument = ("Mul", inner, math.sqrt(2 / math.pi))
    gate = b.expose_sometimes(
        b.op("Add", b.op(kind, b.op(*argument)), b.perturb(1.0, 0.9)), x.shape
    )
    first, second, third = b.rng.sample([x, gate, b.perturb(0.5, 0.6)], 3)
    b.register(b.op("Mul", b.op("Mul", first, second), third), x.shape)


def apply_rotary(b, x, size):
    positions = b.op("Unsqueeze", b.op("Cast", "ids", to=FLOAT), axes=[1, 3])
    angles = b.op("Mul", positions, b.weight(size // 2, scale=0.1))
    both = b.op("Concat", angles, b.perturb(angles, b.op("Neg", angles)), axis=-1)
    halves = [
        b.op("Slice", x, b.ints(start), b.ints(start + size // 2), b.ints(3))
        for start in (0, size // 2)
    ]
    first, second = b.perturb(halves, halves[::-1])
    swapped = b.op("Concat", b.op(b.perturb("Neg", "Abs"), second), first, axis=-1)
    return b.op("Add", b.op("Mul", x, b.op("Cos", both)), b.op("Mul", swapped, b.op("Sin", both)))


def apply_mask(b, scores, heads):
    visible = b.op("Unsqueeze", b.op("Cast", "mask", to=BOOL), axes=b.perturb([1, 2], [1, 3]))
    fill, kind = b.rng.choice([LOWEST, -math.inf, -1e4, -3.0]), b.rng.randrange(3)
    if kind == 0:
        return b.op("Add", scores, b.weight(*b.rng.choice([(heads, 1, 1), (1, heads, 1, 1), ()])))
    if kind == 1:
        # A score that is added to -10000 loses digits, so a whole row of them is only noise.
        return b.op("Add", scores, b.op("Where", visible, 0.0, -3.0 if fill == -1e4 else fill))
    if b.rng.random() < 0.5:
        return b.op("Where", visible, scores, fill)
    return b.op("Where", b.op("Not", visible), fill, scores)


def add_attention(b):
    heads = b.rng.choice([1, 2, 4])
    size, groups = b.width // heads, b.rng.choice([g for g in (1, 2, 4) if g <= heads])
    source, has_rotary, has_cache = (
        b.pick_hidden_state(),
        b.rng.random() < 0.3,
        b.rng.random() < 0.3,
    )

    def project_heads(x, count):
        split = b.op(
            "Reshape",
            b.linear(x, b.width, count * size),
            b.sizes(["B", "S", b.rng.choice([count, -1]), size]),
        )
        return b.op("Transpose", split, perm=[0, 2, 1, 3])

    query, key, value = (
        project_heads(b.pick_hidden_state(), heads),
        project_heads(source, groups),
        project_heads(source, groups),
    )
    if has_rotary:
        query, key = apply_rotary(b, query, size), apply_rotary(b, key, size)
    if has_cache:
        pasts = [
            b.op("Expand", b.weight(1, groups, 3, size), b.sizes(["B", 1, 1, 1])) for _ in "kv"
        ]
        key, value = (
            b.op("Concat", *b.perturb([p, n], [n, p]), axis=2)
            for p, n in zip(pasts, [key, value], strict=True)
        )
    if groups not in (1, heads):
        axis = b.perturb(2, 1)
        repeats = b.ints(*[heads // groups if own == axis else 1 for own in range(5)])
        expanded = (
            b.op("Expand", b.op("Unsqueeze", x, axes=[axis]), repeats) for x in (key, value)
        )
        key, value = (b.op("Reshape", x, b.sizes(["B", heads, -1, size])) for x in expanded)
    scale, scale_position = b.perturb(size**-0.5, 1.0, -0.5), b.rng.randrange(4)
    query = b.op("Mul", query, scale) if scale_position == 0 else query
    key = b.op(
        "Transpose", b.op("Mul", key, scale) if scale_position == 1 else key, perm=[0, 1, 3, 2]
    )
    is_merged = groups == heads and not has_cache and b.rng.random() < 0.3
    if is_merged:
        shapes = [[-1, "S", size], [-1, size, "S"], [-1, "S", size]]
        query, key, value = (
            b.op("Reshape", x, b.sizes(s)) for x, s in zip([query, key, value], shapes, strict=True)
        )
    scores, square = b.op("MatMul", query, key), ["B", heads, "S", "S"]
    scores = b.op("Reshape", scores, b.sizes(square)) if is_merged else scores
    scores = b.op("Div", scores, 1 / scale) if scale_position == 2 else scores
    scores = b.perturb(scores, b.op("Mul", b.op("Tanh", scores), 3.0))
    for _ in range(0 if has_cache else b.rng.randrange(3)):
        scores = apply_mask(b, scores, heads)
    scores = b.op("Mul", scores, abs(scale)) if scale_position == 3 else scores
    weights = b.op("Softmax", scores, axis=b.perturb(3, 2))
    weights = (
        b.op("Where", b.op("IsNaN", weights), b.perturb(0.0, 0.5), weights)
        if b.rng.random() < 0.7
        else weights
    )
    weights = weights if has_cache else b.expose_sometimes(weights, square)
    weights = b.op("Reshape", weights, b.sizes([-1, "S", "S"])) if is_merged else weights
    y = b.op("MatMul", weights, value)
    y = b.op("Reshape", y, b.sizes(["B", heads, "S", size])) if is_merged else y
    y = b.op(
        "Reshape",
        b.op("Transpose", y, perm=b.perturb([0, 2, 1, 3], [0, 1, 2, 3])),
        b.sizes(source.shape),
    )
    b.register(y, source.shape)


def add_attention_with_masked_rows(b):
    """A padded query sees no key. The scores are large, so they come from unquantized inputs."""
    heads = b.rng.choice([1, 2])
    split = b.ints(0, 0, heads, b.width // heads)
    query, key, value = (
        b.op("Transpose", b.op("Reshape", x, split), perm=perm)
        for x, perm in [
            ("x", [0, 2, 1, 3]),
            ("y", [0, 2, 3, 1]),
            (b.pick_hidden_state(), [0, 2, 1, 3]),
        ]
    )
    scores = b.op("Mul", b.op("MatMul", query, key), b.rng.choice([0.25, 4.0, 16.0]))
    is_token = b.op("Cast", "mask", to=BOOL)
    visible = b.op("And", *(b.op("Unsqueeze", is_token, axes=axes) for axes in ([1, 2], [1, 3])))
    fill = b.rng.choice([-1e4, -1e6, -1e9, -1e12, -1e30, LOWEST, -math.inf])
    weights = b.op("Softmax", b.op("Where", visible, scores, fill), axis=3)
    if fill == -math.inf or b.rng.random() < 0.2:
        weights = b.op("Where", b.op("IsNaN", weights), 0.0, weights)
    y = b.op("Transpose", b.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    b.register(b.op("Reshape", y, b.ints(0, 0, b.width)), ("B", "S", b.width))


def add_pool(b):
    """Pools along the sequence, which may be shorter than the kernel, and reads the new length."""
    op, kernel = b.rng.choice(["MaxPool", "AveragePool", "LpPool"]), b.rng.choice([2, 3])
    stride, pads = b.rng.randint(1, kernel), [0, 0]
    attributes = {"kernel_shape": [kernel], "strides": [stride]}
    padding = b.rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if padding == "NOTSET":
        attributes["pads"] = pads = [b.rng.randrange(2), b.rng.randrange(2)]
    else:
        attributes["auto_pad"] = padding
    if op == "AveragePool":
        attributes["count_include_pad"] = b.rng.randrange(2)
    if op != "LpPool" or b.opset >= 18:
        attributes["ceil_mode"] = int(b.rng.random() < 0.3)
    dilation = 1
    if b.opset >= {"MaxPool": 10, "LpPool": 18, "AveragePool": 19}[op] and b.rng.random() < 0.3:
        attributes["dilations"] = [dilation := 2]
    # The runtime needs an input that is shorter than the window by less than a stride.
    missing = max((kernel - 1) * dilation + 1 - stride - sum(pads), 0)
    x = b.op("Transpose", b.pick_hidden_state(), perm=[0, 2, 1])
    pooled = b.op(op, b.op("Concat", *[x] * (missing + 1), axis=2), **attributes)
    b.register(b.op("ReduceMean", b.op("Tanh", pooled), axes=[2]), ("B", b.width, 1))
    b.register(b.op("Sin", b.op("Cast", b.size(pooled, 2), to=FLOAT)), [1])


def add_convolution(b):
    x, width = b.op("Transpose", b.pick_hidden_state(), perm=[0, 2, 1]), b.width
    bias = [b.weight(width)] * b.rng.randrange(2)
    y = b.expose_sometimes(
        b.op("Conv", x, b.weight(width, width, 3, scale=0.1), *bias, pads=[1, 1]), ("B", width, "S")
    )
    if b.rng.random() < 0.6:
        statistics = [
            b.weight(width),
            b.weight(width),
            b.weight(width),
            b.weight(width, scale=0.1, shift=1.0),
        ]
        y = b.op("BatchNormalization", y, *statistics, epsilon=b.rng.choice([1e-5, 0.1]))
    if b.rng.random() < 0.6:
        y = b.op(
            b.rng.choice(["Add", "Mul"]),
            y,
            b.weight(*b.rng.choice([(width, 1), (1, width, 1), (1,)])),
        )
    b.register(b.op("Tanh", b.op("Transpose", y, perm=[0, 2, 1])), ("B", "S", width))


def build_subgraph(b, inputs=(), before=()):
    outer = b.nodes, b.values
    b.nodes, b.values = [], b.values + [Value(i.name, ("B", "S", b.width)) for i in inputs[2:]]
    for _ in range(b.rng.randrange(3)):
        b.rng.choice(STEPS[: -2 if b.rng.random() < 0.8 else None])(b)
    names = [b.op("Identity", value) for value in [*before, b.pick_hidden_state()]]
    outputs = [
        helper.make_tensor_value_info(name, BOOL if name != names[-1] else FLOAT, None)
        for name in names
    ]
    graph = helper.make_graph(b.nodes, "body", inputs, outputs)
    b.nodes, b.values = outer
    return graph


def add_if(b):
    is_long = b.op("Greater", b.size(b.pick_hidden_state(), b.rng.randrange(3)), b.ints(2))
    condition = b.rng.choice(["flag", is_long, b.constant(b.rng.random() < 0.5, bool)])
    b.register(
        b.op("If", condition, then_branch=build_subgraph(b), else_branch=build_subgraph(b)),
        ("B", "S", b.width),
    )


def add_loop(b):
    kinds = [(INT64, []), (BOOL, []), (FLOAT, None)]
    inputs = [helper.make_tensor_value_info(b.make_name(), *kind) for kind in kinds]
    start = [b.constant(2, np.int64), b.constant(True, bool), b.pick_hidden_state()]
    b.register(
        b.op("Loop", *start, body=build_subgraph(b, inputs, [inputs[1].name])), ("B", "S", b.width)
    )


STEPS = [
    *[
        add_unary,
        add_binary,
        add_transpose,
        add_transpose,
        add_reshape,
        add_reshape,
        add_unit_axis,
        add_slice,
        add_concat,
        add_casts,
        add_reduction,
    ],
    *[
        add_shape_arithmetic,
        add_linear,
        add_linear,
        add_embedding,
        add_norm,
        add_norm,
        add_activation,
        add_activation,
    ],
    *[
        add_attention,
        add_attention,
        add_attention,
        add_attention_with_masked_rows,
        add_pool,
        add_convolution,
        add_if,
        add_loop,
    ],
]
