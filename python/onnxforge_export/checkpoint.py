"""Chooses the task and the recipe for a model, and loads its checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from optimum.exporters.tasks import TasksManager
from optimum.utils.save_utils import maybe_save_preprocessors

from .musicgen import trace_musicgen
from .optimum_models import trace_with_optimum
from .tracing import GraphWriter
from .vision_language import trace_vision_language
from .weights import map_loaded_weights

# The model types that Optimum does not export, or not in every form, with their only task.
RECIPES: dict[str, tuple[str, Callable[[Any, GraphWriter], None]]] = {
    "idefics3": ("image-text-to-text", trace_vision_language),
    "smolvlm": ("image-text-to-text", trace_vision_language),
    "llava": ("image-text-to-text", trace_vision_language),
    "musicgen": ("text-to-audio", trace_musicgen),
}
FEATURES = "feature-extraction"
WITH_CACHE = "-with-past"


def _list_tasks(model_type: str) -> list[str]:
    if model_type in RECIPES:
        return [RECIPES[model_type][0]]
    try:
        return list(
            TasksManager.get_supported_tasks_for_model_type(
                model_type, "onnx", library_name="transformers"
            )
        )
    except KeyError:
        raise ValueError(f"Optimum has no exporter for the model type {model_type!r}") from None


def _get_class_name(model_type: str, task: str) -> str | None:
    """The class of Transformers that performs `task`."""
    mappings = TasksManager._TRANSFORMERS_TASKS_TO_MODEL_MAPPINGS
    return mappings.get(task.removesuffix(WITH_CACHE), {}).get(model_type)


def _select_task(model_type: str, architecture: str, task: str | None) -> str:
    """Validates `task`, or infers it from `architecture`, with a cache if the model generates."""
    tasks = _list_tasks(model_type)
    if task is None:
        if model_type in RECIPES or len(tasks) == 1:
            return tasks[0]
        matches = [task for task in tasks if _get_class_name(model_type, task) == architecture]
        cached = [t for t in matches if t.endswith(WITH_CACHE) and not t.startswith(FEATURES)]
        if not matches:
            raise ValueError(
                f"the task of the architecture {architecture!r} is unknown; pass --task to "
                f"`onnxforge export` with one of {', '.join(tasks)}"
            )
        return (cached or matches)[0]
    if (task := TasksManager.map_from_synonym(task)) not in tasks:
        raise ValueError(f"--task is {task!r}, but {model_type!r} has {', '.join(tasks)}")
    return task


def _write_graphs(network: Any, directory: Path, task: str) -> set[str]:
    """Returns the names of the weights that the graphs use."""
    writer = GraphWriter(network, directory)
    if recipe := RECIPES.get(network.config.model_type):
        network.config.save_pretrained(directory)
        network.generation_config.save_pretrained(directory)
        maybe_save_preprocessors(network.config.name_or_path, directory)
        recipe[1](network, writer)
    else:
        trace_with_optimum(network, writer, task)
    return writer.write_weights()


def export_network(network: Any, directory: Path, task: str | None = None) -> str:
    """Exports a float32 Transformers model that is in memory, and returns the task."""
    task = _select_task(network.config.model_type, type(network).__name__, task)
    _write_graphs(network, directory, task)
    return task


def _load_config(checkpoint: Path, trust_remote_code: bool) -> Any:
    settings = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
    if "model_type" not in settings:
        raise ValueError("config.json has no model_type, so it is not a Transformers model")
    if "quantization_config" in settings:
        raise ValueError("its weights are quantized already; use the float checkpoint")
    is_built_in = settings["model_type"] in transformers.CONFIG_MAPPING
    if not is_built_in and "auto_map" in settings and not trust_remote_code:
        raise ValueError(
            "it needs the Python code that comes with it; if you trust that code, run "
            "`onnxforge export --trust-remote-code`"
        )
    return transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)


def export_checkpoint(
    checkpoint: Path, directory: Path, task: str | None = None, trust_remote_code: bool = False
) -> str:
    """Exports a local checkpoint in float32, and returns the task."""
    config = _load_config(checkpoint, trust_remote_code)
    model_type, architecture = config.model_type, (config.architectures or [""])[0]
    # A sentence-transformers model may name the head that it was pretrained with.
    if task is None and (checkpoint / "1_Pooling").is_dir():
        task = FEATURES
    task = _select_task(model_type, architecture, task)
    class_name = _get_class_name(model_type, task) or architecture
    if trust_remote_code and hasattr(config, "auto_map"):
        loader = TasksManager.get_model_class_for_task(task.removesuffix(WITH_CACHE))
        options = {"trust_remote_code": True}
    else:
        loader, options = getattr(transformers, class_name), {}
    if task == "text-classification" and config.pad_token_id is None:
        # A decoder classifies the last token that is not padding.
        config.pad_token_id = config.eos_token_id
    directory.mkdir(parents=True, exist_ok=True)
    with map_loaded_weights(directory):
        network, loading = loader.from_pretrained(
            checkpoint, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        used_weights = _write_graphs(network, directory, task)
    # Transformers initializes them randomly.
    if missing := sorted(used_weights.intersection(loading["missing_keys"])):
        raise ValueError(f"the task {task} needs weights that it lacks, such as {missing[0]}")
    return task
