"""Which models can be exported, and how."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("ONNXFORGE_CACHE", Path.home() / ".cache" / "onnxforge"))


@dataclass(frozen=True)
class Model:
    recipe: str
    """A function in `recipes`."""
    source: str = ""
    """The published model. Without one, the weights are always small and random."""
    task: str = ""
    kind: str = ""
    """The `transformers` model type and, in `tiny`, the settings that make it small."""
    tiny: dict[str, Any] = field(default_factory=dict)
    overlay: str = ""


CACHED = "text-generation-with-past"
LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = LAYERS | TOKENS | {"max_position_embeddings": 96}
GROUPED = TEXT | {"num_key_value_heads": 2}
VISION = LAYERS | {"hidden_size": 32, "image_size": 32, "patch_size": 8}
GPT2 = TOKENS | {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 96}
LLAMA = GROUPED | {"tie_word_embeddings": True}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BART = TOKENS | {
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
WHISPER = BART | {
    "num_mel_bins": 8,
    "max_source_positions": 24,
    "max_target_positions": 96,
    "begin_suppress_tokens": None,
}
SMOLVLM = {
    "text_config": LLAMA | {"model_type": "llama"},
    "vision_config": VISION,
    "image_token_id": 127,
    "pad_token_id": 0,
}
LLAVA = {
    "text_config": GROUPED | {"model_type": "qwen2"},
    "vision_config": VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
    "image_token_index": 127,
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ2SEQ = "text2text-generation-with-past"

MODELS = {
    "gpt2-2023": Model(
        "export_stacked_cache", "openai-community/gpt2", CACHED, "gpt2", GPT2, "2023"
    ),
    "gpt2": Model("export_with_optimum", "openai-community/gpt2", CACHED, "gpt2", GPT2),
    "smollm2": Model("export_with_optimum", SMOLLM2, CACHED, "llama", LLAMA),
    "smollm2-dynamo": Model("export_with_dynamo", SMOLLM2, CACHED, "llama", LLAMA, "dynamo"),
    "bert": Model(
        "export_with_optimum", "google-bert/bert-base-uncased", "fill-mask", "bert", TEXT
    ),
    "vit": Model(
        "export_with_optimum", "google/vit-base-patch16-224", "image-classification", "vit", VISION
    ),
    "minilm": Model("download", "Xenova/all-MiniLM-L6-v2/onnx/model.onnx"),
    "whisper": Model(
        "export_with_optimum",
        "openai/whisper-tiny",
        "automatic-speech-recognition-with-past",
        "whisper",
        WHISPER,
    ),
    "t5": Model(
        "export_with_optimum",
        "google-t5/t5-small",
        SEQ2SEQ,
        "t5",
        T5 | {"decoder_start_token_id": 0},
    ),
    "smolvlm": Model(
        "export_vision_language", "HuggingFaceTB/SmolVLM-256M-Instruct", "vlm", "idefics3", SMOLVLM
    ),
    "llava": Model("export_vision_language", "", "vlm", "llava", LLAVA),
    "donut": Model("export_donut"),
    "musicgen": Model("export_musicgen"),
    # Not transformers.
    "resnet50": Model(
        "export_with_optimum",
        "microsoft/resnet-50",
        "image-classification",
        "resnet",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
    ),
    "piper": Model(
        "download", "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "detector": Model("export_detector"),
}

# Further architectures, each with both exporters.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma": (CACHED, TEXT | {"num_key_value_heads": 1, "head_dim": 16}),
    "gemma2": (CACHED, GROUPED | {"head_dim": 16, "sliding_window": 4}),
    "phi": (CACHED, TEXT),
    "qwen3": (CACHED, GROUPED | {"head_dim": 16}),
    "mistral": (CACHED, GROUPED | {"sliding_window": 4}),
    "gpt_neox": (CACHED, TEXT),
    "gptj": (CACHED, GPT2 | {"rotary_dim": 8}),
    "falcon": (CACHED, TEXT),
    "bloom": (CACHED, TOKENS | {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "bart": (SEQ2SEQ, BART),
    "clip": ("feature-extraction", {"text_config": TEXT, "vision_config": VISION}),
    "modernbert": ("fill-mask", TEXT | {"local_attention": 4, "global_attn_every_n_layers": 2}),
    "albert": ("fill-mask", TEXT | {"embedding_size": 32}),
    "distilbert": (
        "fill-mask",
        TOKENS | {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
    ),
}
for kind, (task, tiny) in ARCHITECTURES.items():
    MODELS[kind] = Model("export_with_optimum", "", task, kind, tiny)
    MODELS[f"{kind}-dynamo"] = Model("export_with_dynamo", "", task, kind, tiny, "dynamo")
