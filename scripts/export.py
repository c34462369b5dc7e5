#!/usr/bin/env python3
"""Export the models that onnxforge is measured on, by name, into a cache directory.

    scripts/export.py gpt2 bert           # real weights, into the cache
    scripts/export.py --tiny gpt2 -o DIR  # the same graphs with small random weights
    scripts/export.py --list

The PyTorch environment is set up in the cache on first use.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from exporters.catalog import CACHE, MODELS

BASE_PACKAGES = [
    "optimum-onnx==0.1.*",
    "transformers==4.57.*",
    "tokenizers==0.22.*",
    "onnxruntime",
    "onnxscript",
    "accelerate",
    "sentencepiece",
    "pillow",
]
# Installed beside the base environment, and put in front of it for the exports that need them.
OVERLAYS = {
    "2023": ["transformers==4.27.4", "tokenizers==0.13.3"],
    "dynamo": ["transformers==5.0.*", "tokenizers==0.22.*", "huggingface_hub==1.3.*"],
}


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run([str(word) for word in command], check=True, env=env)


def ensure_base_environment() -> Path:
    root = CACHE / "env" / "torch"
    python = root / "bin" / "python"
    if not python.exists():
        # conda-forge has a PyTorch without the gigabytes of CUDA libraries.
        if shutil.which("micromamba"):
            packages = ["python=3.11", "pytorch-cpu=2.8", "pip"]
            run("micromamba", "create", "-yq", "-p", root, "-c", "conda-forge", *packages)
        else:
            run(sys.executable, "-m", "venv", root)
            run(python, "-m", "pip", "install", "-q", "torch==2.8.*")
    if not (root / "ready").exists():
        run(python, "-m", "pip", "install", "-q", *BASE_PACKAGES)
        (root / "ready").touch()
    return root


def ensure_overlay(python: Path, name: str) -> Path:
    directory = CACHE / "env" / name
    if not directory.exists():
        packages = OVERLAYS[name]
        run(python, "-m", "pip", "install", "-q", "--no-deps", "--target", directory, *packages)
        if name == "dynamo":
            run(python, "-m", "pip", "install", "-q", "httpx", "typer-slim", "shellingham")
    return directory


def export(name: str, directory: Path, tiny: bool) -> None:
    root = ensure_base_environment()
    python = root / "bin" / "python"
    search_path = [Path(__file__).parent, Path(__file__).parent.parent / "python"]
    if MODELS[name].overlay:
        search_path.insert(0, ensure_overlay(python, MODELS[name].overlay))
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "LD_LIBRARY_PATH": str(root / "lib"),
    }
    # A failed export must not be mistaken for a complete one.
    partial = directory.with_name(directory.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    run(python, "-m", "exporters", name, partial, *(["--tiny"] if tiny else []), env=env)
    partial.rename(directory)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--tiny", action="store_true", help="small random weights, graphs only")
    parser.add_argument("-o", "--output", type=Path, help=f"default: {CACHE}/models or /tiny")
    parser.add_argument("--list", action="store_true", help="list the names")
    parser.add_argument("--environment", action="store_true", help="only set it up, and print it")
    args = parser.parse_args()
    if args.environment:
        print(ensure_base_environment())
        return
    if args.list or not args.names:
        print("\n".join(MODELS))
        return
    for name in args.names:
        if name not in MODELS:
            parser.error(f"unknown model {name!r}; see --list")
    for name in args.names:
        directory = (args.output or CACHE / ("tiny" if args.tiny else "models")) / name
        if not directory.exists():
            export(name, directory, args.tiny)
        print(directory)


if __name__ == "__main__":
    main()
