"""Tracing in which the exporter never sees a weight.

PyTorch's exporter copies each parameter several times, and Optimum then loads the file again. Here
the weights are traced as graph inputs, and afterwards streamed into an external data file.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .weights import ALIGNMENT, get_tensor_bytes, release_mapped_pages

Axes = dict[int, str]
"""The name of each dynamic axis."""
Inputs = dict[str, tuple[Tensor, Axes]]
"""An example and the dynamic axes of each input."""

TOKEN_AXES = {0: "batch", 1: "sequence"}
OPSET = 18
TRANSPOSED_SUFFIX = ".transposed"
# Shape inference in runtimes reads only the tensors that are in the graph's own file.
MAX_INLINE_BYTES = 1024


class _StatelessModule(nn.Module):
    """Calls `function`. The submodules of `network` name the nodes, but it reports no parameter."""

    def __init__(self, network: nn.Module, function: Callable[..., Any], input_count: int) -> None:
        super().__init__()
        self._modules.update(network._modules)
        self.call_function = lambda inputs: function(*inputs[:input_count])
        self.outputs: list[Tensor] = []
        self.eval()

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:
        return {}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # The tracer knows a tensor by its identity, so the network's weights are the other inputs.
        leaves = tree_leaves(self.call_function(inputs))
        self.outputs = [leaf for leaf in leaves if leaf is not None]
        return tuple(self.outputs)


class GraphWriter:
    """Writes the graphs of one network into a directory."""

    def __init__(self, network: nn.Module, directory: Path) -> None:
        self.network, self.directory = network.eval().requires_grad_(False), directory
        # A tied weight keeps its first name.
        names = {
            id(t): (name, t) for name, t in reversed(network.state_dict(keep_vars=True).items())
        }
        self.weights: dict[str, Tensor] = dict(reversed(names.values()))
        self.graphs: list[Path] = []
        directory.mkdir(parents=True, exist_ok=True)

    def trace(
        self, name: str, function: Callable[..., Any], inputs: Inputs, outputs: dict[str, Axes]
    ) -> None:
        """Writes the graph `name` of `function`. `write_weights` completes it."""
        self.trace_to_file(
            self.directory / f"{name}.onnx",
            function,
            [example for example, _ in inputs.values()],
            list(inputs),
            list(outputs),
            {name: axes for name, (_, axes) in inputs.items()} | outputs,
        )

    @torch.no_grad()
    def trace_to_file(
        self,
        path: Path,
        function: Callable[..., Any],
        examples: Sequence[Tensor],
        input_names: list[str],
        output_names: list[str],
        dynamic_axes: dict[str, Axes],
        opset: int = OPSET,
    ) -> None:
        if len(input_names) != len(examples):
            raise ValueError(f"{path.name} has {len(examples)} inputs, but the names {input_names}")
        module = _StatelessModule(self.network, function, len(examples))
        torch.onnx.export(
            module,
            (*examples, *self.weights.values()),
            str(path),
            input_names=[*input_names, *self.weights],
            output_names=output_names,
            dynamic_axes=dynamic_axes,
            opset_version=opset,
            dynamo=False,
        )
        # The exporter invents a name for each size that it cannot infer, also for a fixed one.
        model = onnx.load(path)
        declared = {name for axes in dynamic_axes.values() for name in axes.values()}
        for output, tensor in zip(model.graph.output, module.outputs, strict=True):
            for dim, size in zip(output.type.tensor_type.shape.dim, tensor.shape, strict=False):
                if dim.dim_param not in declared:
                    dim.dim_value = size
        onnx.save(model, path)
        self.graphs.append(path)

    def write_weights(self) -> set[str]:
        """Turns the weight inputs of each graph into initializers, and returns their names."""
        return {name for path in self.graphs for name in self._write_graph_weights(path)}

    def _write_graph_weights(self, path: Path) -> list[str]:
        model, data_path = onnx.load(path), path.with_name(f"{path.name}_data")
        graph = model.graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        names = [name for name in types if name in self.weights]
        transposed = _remove_transposes(graph, set(names))
        with data_path.open("wb") as file:
            for name in names:
                tensor, stored_name = self.weights[name], name
                if name in transposed:
                    tensor, stored_name = tensor.T, name + TRANSPOSED_SUFFIX
                initializer = graph.initializer.add(
                    name=stored_name, data_type=types[name], dims=tensor.shape
                )
                if tensor.nbytes <= MAX_INLINE_BYTES:
                    initializer.raw_data = bytes(get_tensor_bytes(tensor))
                    continue
                file.write(bytes(-file.tell() % ALIGNMENT))
                entries = {
                    "location": data_path.name,
                    "offset": file.tell(),
                    "length": tensor.nbytes,
                }
                initializer.data_location = onnx.TensorProto.EXTERNAL
                for key, entry in entries.items():
                    initializer.external_data.add(key=key, value=str(entry))
                file.write(get_tensor_bytes(tensor))
                release_mapped_pages()
        if not data_path.stat().st_size:
            data_path.unlink()
        other_inputs = [value for value in graph.input if value.name not in self.weights]
        graph.ClearField("input")
        graph.input.extend(other_inputs)
        path.write_bytes(model.SerializeToString())
        return names


def _iter_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _iter_graphs(attribute.g)


def _remove_transposes(root: onnx.GraphProto, weights: set[str]) -> set[str]:
    """Replaces `Transpose(W)` by a weight with a suffix, if W has no other consumer.

    Other tools expect the constant operand of a MatMul to be an initializer.
    """
    candidates = set(weights)
    for graph in _iter_graphs(root):
        outputs = {output.name for output in graph.output}
        for node in graph.node:
            is_foldable = node.op_type == "Transpose" and node.output[0] not in outputs
            if not is_foldable or [list(a.ints) for a in node.attribute] != [[1, 0]]:
                candidates.difference_update(node.input)
    for graph in list(_iter_graphs(root)):
        renamed = {}
        for index, node in reversed(list(enumerate(graph.node))):
            if candidates.intersection(node.input):
                renamed[node.output[0]] = node.input[0] + TRANSPOSED_SUFFIX
                del graph.node[index]
        for node in (node for inner in _iter_graphs(graph) for node in inner.node):
            node.input[:] = [renamed.get(name, name) for name in node.input]
    return candidates


def make_cache_signature(
    layer_count: int, head_count: int, head_size: int
) -> tuple[Inputs, dict[str, Axes]]:
    """A key and a value for each layer, as inputs and as outputs. The example has 3 tokens."""
    names = [f"{layer}.{part}" for layer in range(layer_count) for part in ("key", "value")]
    axes = {0: "batch", 2: "past"}
    inputs = {
        f"past_key_values.{n}": (torch.randn(2, head_count, 3, head_size), axes) for n in names
    }
    return inputs, {f"present.{name}": {0: "batch", 2: "total"} for name in names}
