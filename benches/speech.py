"""`--all-weights` on the text-to-speech models Piper and Kokoro.

benches/speech.py [--save speech.npy]

It needs piper-tts, for its phonemizer, and transformers with PyTorch, for Whisper.
"""

import argparse
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from piper_tts.phoneme_ids import phonemes_to_ids
from piper_tts.phonemize_espeak import EspeakPhonemizer
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from common import (
    create_session,
    describe_hardware,
    get_export_path,
    get_size_megabytes,
    measure_interleaved,
    print_table,
    run_onnxforge,
)

SENTENCES = [
    "The train to the coast leaves early in the morning.",
    "Please close the window before you go to bed.",
    "She found an old map under the kitchen table.",
    "Heavy rain kept the children inside all afternoon.",
    "A small boat drifted slowly toward the harbor.",
    "The doctor asked him to breathe in and hold still.",
    "We planted apple trees along the edge of the field.",
    "Nobody knew why the lights had gone out.",
    "Fresh bread tastes best with a little butter.",
    "The museum opens a new room for modern painting next week.",
]
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
WHISPER = "openai/whisper-tiny"


def resample(audio: Any, rate: int) -> Any:
    """To 16 kHz."""
    length = len(audio) * 16000 // rate
    return np.fft.irfft(np.fft.rfft(audio)[: length // 2 + 1], length) * length / len(audio)


def align(costs: Any) -> float:
    """The least total cost of a monotonic path through `costs`, from corner to corner."""
    previous = np.concatenate([[0], np.full(costs.shape[1], np.inf)])
    for row in costs:
        entering, sums = np.minimum(previous[:-1], previous[1:]) + row, np.cumsum(row)
        previous = np.concatenate([[np.inf], sums + np.minimum.accumulate(entering - sums)])
    return float(previous[-1])


def measure_spectral_distance(expected: Any, actual: Any) -> float:
    """The RMS difference of 80 log-mel bands in dB, averaged over frames after time warping."""
    filters = mel_filter_bank(257, 80, 0, 8000, 16000, mel_scale="slaney")
    analyze = partial(spectrogram, power=2.0, mel_filters=filters, log_mel="dB", db_range=60)
    a, b = (analyze(own, window_function(512), 512, 160).T for own in (expected, actual))
    return align(np.sqrt(((a[:, None] - b[None]) ** 2).mean(2))) / max(len(a), len(b))


def count_word_errors(expected: str, actual: str) -> int:
    a, b = (re.findall(r"[a-z']+", text.lower()) for text in (expected, actual))
    distances = list(range(len(b) + 1))
    for row, word in enumerate(a, 1):
        previous, distances = distances, [row]
        for column, other in enumerate(b):
            substituted = previous[column] + (word != other)
            distances.append(min(substituted, previous[column + 1] + 1, distances[-1] + 1))
    return distances[-1]


def transcribe(clips: list[Any]) -> list[str]:
    processor = WhisperProcessor.from_pretrained(WHISPER)
    features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    return list(processor.batch_decode(model.generate(features, language="en"), True))


def compare(name: str, source: Path, feeds: list[Any], rate: int, seconds: float) -> list[Any]:
    """Prints the figures of one model, and returns its float audio."""
    paths = {"float": source, "ours": run_onnxforge(source, "all", "quantize", "--all-weights")}
    sessions = {label: create_session(path) for label, path in paths.items()}
    clips = {
        label: [resample(own.run(None, feed)[0].ravel(), rate) for feed in feeds]
        for label, own in sessions.items()
    }
    rows = [
        {
            "model": f"{name} {label}",
            "MB": get_size_megabytes(paths[label]),
            "dB": float(np.mean(list(map(measure_spectral_distance, clips["float"], own)))),
        }
        for label, own in clips.items()
    ]
    if len(feeds) == len(SENTENCES):
        for row, own in zip(rows, clips.values(), strict=True):
            row["word errors"] = sum(map(count_word_errors, SENTENCES, transcribe(own)))
    if seconds:
        runs = {label: partial(own.run, None, feeds[0]) for label, own in sessions.items()}
        times = measure_interleaved(runs, seconds).values()
        rows = [row | {"ms": time} for row, time in zip(rows, times, strict=True)]
    print_table(rows)
    return clips["float"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="for Piper's float audio, at 16 kHz")
    parser.add_argument("--seconds", type=float, default=1, help="to time each model; 0 skips that")
    args = parser.parse_args()
    print(describe_hardware() + "\n")
    phonemizer = EspeakPhonemizer()
    phonemes = [phonemizer.phonemize("en-us", sentence)[0] for sentence in SENTENCES]
    # Without noise, so that the two models differ only by rounding.
    scales = np.array([0, 1, 0], np.float32)
    feeds = [
        {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
        for ids in map(phonemes_to_ids, phonemes)
    ]
    clips = compare("Piper", get_export_path("piper"), feeds, 22050, args.seconds)
    if args.save:
        np.save(args.save, np.concatenate(clips))

    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    # Without a voice file the audio is not intelligible, so it is only compared by spectrum.
    voice = {"style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
    feeds = [
        {"input_ids": np.array([[0, *(vocabulary[c] for c in own if c in vocabulary), 0]])} | voice
        for own in phonemes[:3]
    ]
    compare("Kokoro", Path(hf_hub_download(KOKORO, "onnx/model.onnx")), feeds, 24000, args.seconds)


if __name__ == "__main__":
    main()
