"""`--all-weights` beside `quantize_dynamic`, on published models that are not transformers.

benches/published.py DIRECTORY --speech speech.npy

DIRECTORY holds .onnx files, as from the wheels that docs/all-weights.md lists. `speech.npy` holds
at least five seconds of 16 kHz audio, such as the one that benches/speech.py writes.
"""

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common import (
    Feeds,
    create_session,
    describe_hardware,
    get_size_megabytes,
    measure_interleaved,
    print_table,
    run_onnxforge,
    run_peer,
)

TEXT = Path(__file__).parent.parent.joinpath("docs", "architecture.md").read_text()
SAMPLE_COUNT = 4


def render_text(lines: list[str], height: int, width: int) -> Any:
    """Black lines on white, as `[1, 3, height, width]` from -1 to 1."""
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(30)
    ImageDraw.Draw(image).multiline_text((4, 4), "\n".join(lines), "black", font, spacing=24)
    return (np.asarray(image, np.float32) / 127.5 - 1).transpose(2, 0, 1)[None]


def list_text_lines(width: int) -> list[str]:
    words = " ".join(re.findall(r"[A-Za-z0-9]+[,.]?", TEXT))
    return [words[start : start + width].strip() for start in range(0, len(words), width)]


def make_feeds(path: Path, inputs: list[Any], speech: Any, index: int) -> Feeds:
    """Text pictures, speech and file contents where a model takes those, and else random data."""
    rng = np.random.default_rng(index)
    clip = speech[index * 8000 + 4000 :]
    feeds = {}
    for port in inputs:
        shape = [size if isinstance(size, int) and size > 0 else None for size in port.shape]
        value: Any
        match port.name, shape:
            case "x", [_, 3, _, _]:
                lines = list_text_lines(20)[index * 6 :]
                is_page = "det" in path.name
                value = (
                    render_text(lines[:6], 320, 320) if is_page else render_text(lines[:1], 48, 320)
                )
            case "bytes", _:
                value = np.frombuffer(TEXT.encode(), np.uint8)[None, index * 2048 :][:, :2048]
            case "sr" | "waveforms_lens", _:
                value = np.full([1] * len(shape), 16000)
            case "input", [_, 576]:
                value = clip[: 20 * 576].reshape(20, 576)
            case "input" | "waveforms", _:
                value = clip[None, : 576 if "vad" in path.name else 16000]
            case _, [_, 43844, 1]:
                value = clip[None, :43844, None]
            case "h" | "c" | "state", _:
                value = np.zeros([size or 1 for size in shape])
            case "input_lengths", _:
                value = np.array([64])
            case _, [None, None]:
                value = rng.integers(1, 14, (1, 64))
            case _:
                value = rng.standard_normal([size or 1 for size in shape])
        dtype = port.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
        feeds[port.name] = value.astype(dtype)
    return feeds


def measure_model(source: Path, speech: Any, seconds: float) -> dict[str, Any]:
    paths = {"float": source, "ours": run_onnxforge(source, "all", "quantize", "--all-weights")}
    sessions = {label: create_session(path) for label, path in paths.items()}
    inputs = sessions["float"].get_inputs()
    samples = [make_feeds(source, inputs, speech, index) for index in range(SAMPLE_COUNT)]
    try:
        paths["ORT"] = run_peer(source, "quantize_dynamic")
        sessions["ORT"] = create_session(paths["ORT"])
    except Exception:
        print(f"{source.name}: quantize_dynamic fails, or its output does not load")
    outputs = {
        label: np.concatenate(
            [
                part.ravel()
                for feeds in samples
                for part in own.run(None, feeds)
                if part.dtype.kind == "f"
            ]
        )
        for label, own in sessions.items()
    }
    expected = outputs.pop("float").astype(float)
    row: dict[str, Any] = {"model": source.stem}
    row |= {f"{label} MB": get_size_megabytes(path) for label, path in paths.items()}
    for label, actual in outputs.items():
        row[f"{label} error"] = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if seconds:
        runs = {
            label: partial(sessions[label].run, None, samples[0]) for label in ("float", "ours")
        }
        times = measure_interleaved(runs, seconds)
        row |= {"float ms": times["float"], "time ratio": times["ours"] / times["float"]}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=1, help="to time each model; 0 skips that")
    args = parser.parse_args()
    print(describe_hardware() + "\n")
    speech = np.load(args.speech)
    print_table(
        [
            measure_model(path, speech, args.seconds)
            for path in sorted(args.directory.glob("*.onnx"))
        ]
    )


if __name__ == "__main__":
    main()
