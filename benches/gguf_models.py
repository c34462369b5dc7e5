"""Converts a checkpoint of the Llama architecture for llama.cpp and onnxruntime-genai, once.

As a program, it prints the files: gguf_models.py CHECKPOINT.
"""

import ctypes
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from common import CACHE, WORK

DIRECTORY = WORK / "generation"
TORCH_ENVIRONMENT = CACHE / "env" / "torch"


def download_checkpoint(checkpoint: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    return Path(snapshot_download(checkpoint, allow_patterns=["*.json", "model.safetensors"]))


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """NumPy has no bf16, which is the upper half of an f32."""
    import safetensors

    weights = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] == "BF16":
            array = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        else:
            array = np.frombuffer(tensor["data"], {"F32": "<f4", "F16": "<f2"}[tensor["dtype"]])
        weights[name] = array.astype("<f4").reshape(tensor["shape"])
    return weights


def write_float_gguf(source: Path, output: Path) -> None:
    import gguf

    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(output, "llama")
    head_count, width = config["num_attention_heads"], config["hidden_size"]
    head_size = config.get("head_dim") or width // head_count
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_count)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    indices = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([added.get(index) or texts[index] for index in indices])
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_token_types([kinds[index in added] for index in indices])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in read_weights(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent elements, and Transformers the two halves of a head.
            halves = weight.reshape(-1, 2, head_size // 2, width)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def get_gguf_path(checkpoint: str, file_type: str) -> Path:
    """`file_type` is `F32`, or a quantization such as `Q8_0`."""
    import llama_cpp

    output = DIRECTORY / f"{Path(checkpoint).name}-{file_type}.gguf"
    if output.exists():
        return output
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    partial = output.with_suffix(".partial")
    if file_type == "F32":
        write_float_gguf(download_checkpoint(checkpoint), partial)
    else:
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        paths = map(os.fsencode, [get_gguf_path(checkpoint, "F32"), partial])
        if llama_cpp.llama_model_quantize(*paths, ctypes.byref(parameters)):
            raise SystemExit(f"quantizing {checkpoint} to {file_type} failed")
    return partial.rename(output)


def get_genai_directory(checkpoint: str) -> Path:
    """genai's int4 model. Its builder imports PyTorch, which the export environment has."""
    output = DIRECTORY / f"{Path(checkpoint).name}-genai"
    if not (output / "genai_config.json").exists():
        package = find_spec("onnxruntime_genai")
        assert package and package.origin
        builder = Path(package.origin).parent / "models" / "builder.py"
        # It also needs a later Transformers than Optimum takes.
        python, packages = TORCH_ENVIRONMENT / "bin" / "python", DIRECTORY / "packages"
        install = ["-m", "pip", "install", "--quiet", "--target", packages, "transformers>=5"]
        environment = os.environ | {"LD_LIBRARY_PATH": str(TORCH_ENVIRONMENT / "lib")}
        if not packages.exists():
            subprocess.run([python, *map(str, install)], env=environment, check=True)
        environment["PYTHONPATH"] = str(packages)
        arguments = ["-i", download_checkpoint(checkpoint), "-o", output, "-p", "int4", "-e", "cpu"]
        command = [python, builder, *arguments]
        subprocess.run([*map(str, command), "-c", DIRECTORY / "cache"], env=environment, check=True)
    return output


if __name__ == "__main__":
    for own_type in ["F32", "Q8_0", "Q4_0"]:
        print(get_gguf_path(sys.argv[1], own_type))
    print(get_genai_directory(sys.argv[1]))
