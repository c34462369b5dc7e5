"""Whisper transcribes English: whisper.py SPEECH.wav (16 kHz, mono, 16 bits)"""

import sys
import wave
from pathlib import Path

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from encoder_decoder import run

NAME = "openai/whisper-tiny"
TASK = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"

if __name__ == "__main__":
    processor = AutoProcessor.from_pretrained(NAME)
    with wave.open(sys.argv[1]) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    task = processor.tokenizer(TASK, add_special_tokens=False, return_tensors="pt")
    network = AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
    results = run(f"hf://{NAME}", network, features, task.input_ids, Path("demo/whisper"))
    for kind, tokens in results.items():
        print(f"{kind}: {processor.decode(tokens, skip_special_tokens=True)!r}")
