"""Tokens per second of `TextGenerator`, beside llama.cpp and onnxruntime-genai.

All engines continue the same token ids greedily, and take turns in one process. Needs a native build
of llama.cpp: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
"""

import argparse
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import onnxforge
from common import BINARY, THREADS, describe_hardware, get_export_path, print_table
from engines import measure_limits
from gguf_models import DIRECTORY, get_genai_directory, get_gguf_path

NEW_TOKEN_COUNT = 64
# Runs the prompt, and yields NEW_TOKEN_COUNT + 1 tokens.
Engine = Callable[[list[int]], Iterator[int]]


def load_onnxforge(export: Path, mode: str, arguments: argparse.Namespace) -> Engine:
    directory = DIRECTORY / f"{export.name}-{mode}"
    if mode == "float":
        directory = export
    elif not (arguments.reuse and directory.exists()):
        shutil.rmtree(directory, ignore_errors=True)
        command = [BINARY, "quantize", f"--{mode}", export, "-o", directory]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    generator = onnxforge.TextGenerator(directory, threads=arguments.threads)
    return lambda prompt: generator.stream_tokens(
        prompt, max_new_tokens=NEW_TOKEN_COUNT + 1, ignore_eos=True, temperature=0
    )


def load_llama_cpp(path: Path, length: int, thread_count: int) -> Engine:
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        n_ctx=length + 2 * NEW_TOKEN_COUNT,
        n_threads=thread_count,
        n_threads_batch=thread_count,
        flash_attn=True,
        verbose=False,
    )

    def generate(prompt: list[int]) -> Iterator[int]:
        model.reset()
        for _ in range(NEW_TOKEN_COUNT + 1):
            model.eval(prompt)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield prompt[0]

    return generate


def load_genai(directory: Path, thread_count: int) -> Engine:
    import onnxruntime_genai as genai

    config = genai.Config(str(directory))
    options = f'{{"session_options": {{"intra_op_num_threads": {thread_count}}}}}'
    config.overlay(f'{{"model": {{"decoder": {options}}}}}')
    model = genai.Model(config)

    def generate(prompt: list[int]) -> Iterator[int]:
        parameters, length = genai.GeneratorParams(model), len(prompt) + NEW_TOKEN_COUNT + 1
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(prompt, np.int32))
        for _ in range(NEW_TOKEN_COUNT + 1):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return generate


def measure_rates(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Prefill and decode tokens/s."""
    # Until the last engine's threads have stopped spinning.
    time.sleep(0.1)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in engine(prompt)]
    return len(prompt) / (times[0] - start), NEW_TOKEN_COUNT / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2", help="an export's name or decoder file")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--modes", nargs="*", default=["int8", "int4"], help="or float")
    parser.add_argument("--peers", nargs="*", default=["Q8_0", "Q4_0", "genai"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 1024])
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--reuse", action="store_true", help="keep our files of the last run")
    arguments = parser.parse_args()

    export = get_export_path(arguments.model).parent
    engines = {
        f"onnxforge {mode}": load_onnxforge(export, mode, arguments) for mode in arguments.modes
    }
    for peer in arguments.peers:
        if peer == "genai":
            directory = get_genai_directory(arguments.checkpoint)
            engines["genai int4"] = load_genai(directory, arguments.threads)
        else:
            path = get_gguf_path(arguments.checkpoint, peer)
            length = max(arguments.lengths)
            engines[f"llama.cpp {peer}"] = load_llama_cpp(path, length, arguments.threads)

    rows: dict[str, dict[str, object]] = {name: {"Engine": name} for name in engines}
    for length in arguments.lengths:
        prompt = np.random.default_rng(length).integers(100, 20_000, length).tolist()
        rounds = [
            [measure_rates(engine, prompt) for engine in engines.values()]
            for _ in range(arguments.rounds)
        ]
        for name, (prefill, decode) in zip(engines, np.median(rounds, axis=0), strict=True):
            rows[name] |= {f"Prefill {length}": prefill, f"Decode after {length}": decode}
        print(f"Bandwidth after {length} tokens: {measure_limits(arguments.threads)['GB/s']} GB/s")
    print(f"{describe_hardware()}, {arguments.threads} threads, median tokens/s\n")
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
