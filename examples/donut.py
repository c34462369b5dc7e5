"""Donut reads a receipt: donut.py PICTURE"""

import sys
from pathlib import Path

from PIL import Image
from transformers import DonutProcessor, VisionEncoderDecoderModel

from encoder_decoder import run

NAME = "naver-clova-ix/donut-base-finetuned-cord-v2"

if __name__ == "__main__":
    processor = DonutProcessor.from_pretrained(NAME)
    pixels = processor(Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt").pixel_values
    task = processor.tokenizer("<s_cord-v2>", add_special_tokens=False, return_tensors="pt")
    network = VisionEncoderDecoderModel.from_pretrained(NAME)
    results = run(f"hf://{NAME}", network, pixels, task.input_ids, Path("demo/donut"))
    for kind, tokens in results.items():
        print(f"{kind}: {processor.token2json(processor.tokenizer.decode(tokens))}")
