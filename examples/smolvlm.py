"""SmolVLM-256M describes a picture: smolvlm.py PICTURE"""

import sys
from pathlib import Path

from image_to_text import describe

if __name__ == "__main__":
    describe("HuggingFaceTB/SmolVLM-256M-Instruct", sys.argv[1], Path("demo/smolvlm"))
