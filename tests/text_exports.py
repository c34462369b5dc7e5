"""Fixtures with a tokenizer, and text for them."""

import json
import shutil

import numpy as np

from support import FIXTURES

MASK_TOKEN = 127


def create_export(tmp_path, name, mask_token=None, **config):
    """Copies a fixture, and adds a tokenizer in which "w7" is token 7."""
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    write_tokenizer(directory, mask_token)
    (directory / "generation_config.json").write_text(json.dumps(config))
    return directory


def write_tokenizer(directory, mask_token=None):
    names = {token: f"w{token}" for token in range(128)} | {MASK_TOKEN: mask_token or "w127"}
    vocabulary = {name: token for token, name in names.items()}
    tokenizer = dict.fromkeys(
        ["truncation", "padding", "normalizer", "post_processor", "decoder"]
    ) | {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_text(path, line_count=12, seed=0):
    """Writes lines of 8 tokens, and returns their ids."""
    tokens = np.random.default_rng(seed).integers(3, 120, (line_count, 8))
    path.write_text("".join(" ".join(f"w{token}" for token in line) + "\n" for line in tokens))
    return tokens
