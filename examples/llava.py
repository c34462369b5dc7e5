"""LLaVA-interleave-Qwen describes a picture: llava.py PICTURE"""

import sys
from pathlib import Path

from image_to_text import describe

if __name__ == "__main__":
    describe("llava-hf/llava-interleave-qwen-0.5b-hf", sys.argv[1], Path("demo/llava"))
