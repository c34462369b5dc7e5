"""Quantized models on their own tasks: sentence embeddings, and photographs.

benches/tasks.py --text some.txt --photos DIRECTORY
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from common import (
    create_session,
    describe_hardware,
    get_export_path,
    get_size_megabytes,
    measure_interleaved,
    print_table,
    run_onnxforge,
    run_peer,
)


def measure_sentence_embeddings(text: Path) -> dict[str, Any]:
    source = get_export_path("minilm")
    tokenizer = Tokenizer.from_file(str(get_export_path("bert").with_name("tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(128)
    sentences = [own for own in " ".join(text.read_text().split()).split(". ") if len(own) > 40]
    encoded = tokenizer.encode_batch(sentences[:200])
    ids, mask = (
        np.array([getattr(own, part) for own in encoded]) for part in ("ids", "attention_mask")
    )
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    embeddings = []
    for model in (source, run_onnxforge(source, "int8", "quantize")):
        pooled = (create_session(model).run(None, feeds)[0] * mask[..., None]).sum(1)
        embeddings.append(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    cosines = (embeddings[0] * embeddings[1]).sum(1)
    return {
        "sentences": len(ids),
        "worst cosine": f"{cosines.min():.5f}",
        "mean cosine": f"{cosines.mean():.5f}",
    }


def crop_photographs(photos: list[Path], mean: Any, deviation: Any) -> Any:
    """Each photograph's centre square, and its middle half."""
    all_crops = []
    for photo in photos:
        image = Image.open(photo).convert("RGB")
        x, y = image.width / 2, image.height / 2
        for half in (min(x, y), min(x, y) / 2):
            square = image.resize((224, 224), box=(x - half, y - half, x + half, y + half))
            all_crops.append(((np.asarray(square) / 255 - mean) / deviation).transpose(2, 0, 1))
    return np.array(all_crops, np.float32)[:, None]


def classify(name: str, models: dict[str, Path], images: Any) -> list[dict[str, Any]]:
    sessions = {label: create_session(path) for label, path in models.items()}
    logits = {
        label: np.concatenate([own.run(None, {"pixel_values": image})[0] for image in images])
        for label, own in sessions.items()
    }
    logs = {
        label: own - np.log(np.exp(own.astype(float)).sum(1, keepdims=True))
        for label, own in logits.items()
    }
    times = measure_interleaved(
        {
            label: partial(own.run, None, {"pixel_values": images[0]})
            for label, own in sessions.items()
        }
    )
    return [
        {
            "model": name,
            "contender": label,
            "MB": get_size_megabytes(models[label]),
            "relative error": float(
                np.linalg.norm(own - logits["float"]) / np.linalg.norm(logits["float"])
            ),
            "KL": float((np.exp(logs["float"]) * (logs["float"] - logs[label])).sum(1).mean()),
            "same top class": f"{(own.argmax(1) == logits['float'].argmax(1)).sum()} of {len(own)}",
            "ms": times[label],
        }
        for label, own in logits.items()
    ]


def measure_image_classifiers(directory: Path) -> list[dict[str, Any]]:
    photos = sorted(
        file for file in directory.iterdir() if file.suffix in (".jpg", ".jpeg", ".png")
    )
    vit, resnet = get_export_path("vit"), get_export_path("resnet50")
    rows = classify(
        "vit",
        {"float": vit, "onnxforge int8": run_onnxforge(vit, "int8", "quantize")},
        crop_photographs(photos, 0.5, 0.5),
    )
    # A third of the photographs calibrate, and are not measured on.
    imagenet = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    with tempfile.TemporaryDirectory() as data:
        for index, image in enumerate(crop_photographs(photos[::3], *imagenet)):
            np.savez(f"{data}/{index}.npz", pixel_values=image)
        static = ["quantize", "--static", "--calibration", data]
        models = {
            "float": resnet,
            "onnxforge static": run_onnxforge(resnet, "static", *static),
            "onnxforge static, min-max": run_onnxforge(
                resnet, "minmax", *static, "--percentile", "100"
            ),
            "ORT static, per channel": run_peer(resnet, "quantize_static", data),
        }
    return rows + classify(
        "resnet50", models, crop_photographs(photos[1::3] + photos[2::3], *imagenet)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--photos", type=Path)
    args = parser.parse_args()
    print(describe_hardware() + "\n")
    if args.text:
        print_table([measure_sentence_embeddings(args.text)])
    if args.photos:
        print_table(measure_image_classifiers(args.photos))


if __name__ == "__main__":
    main()
