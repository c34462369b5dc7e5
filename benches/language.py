"""Feeding text to a language model, and comparing what two of them predict."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

from common import Feeds, get_export_path

WINDOW = 128
WINDOWS = 8


class Text:
    """Eight windows of 128 tokens. For a masked model, every sixth token is masked."""

    def __init__(self, model: Path, file: Path) -> None:
        vocabulary = model.with_name("tokenizer.json")
        if not vocabulary.exists():
            vocabulary = get_export_path("gpt2").with_name("tokenizer.json")
        tokenizer = Tokenizer.from_file(str(vocabulary))
        tokenizer.no_truncation()
        ids = tokenizer.encode(file.read_text(), add_special_tokens=False).ids
        if len(ids) < WINDOW * WINDOWS:
            raise SystemExit(f"{file} has fewer than {WINDOW * WINDOWS} tokens")
        self.tokens = np.array(ids[: WINDOW * WINDOWS]).reshape(WINDOWS, WINDOW)
        self.inputs = self.tokens.copy()
        self.is_masked = (mask := tokenizer.token_to_id("[MASK]")) is not None
        if self.is_masked:
            self.inputs[:, 3:-1:6] = mask
            self.inputs[:, [0, -1]] = [tokenizer.token_to_id(end) for end in ("[CLS]", "[SEP]")]

    def predictions(self, session: ort.InferenceSession) -> Any:
        """Log-probabilities, one row for each scored position."""
        name = session.get_outputs()[0].name
        if name == "probs":
            # This export predicts at the last position only.
            prefixes = [row[None, :end] for row in self.inputs for end in range(16, WINDOW + 1, 16)]
            last = [session.run([name], make_feeds(session, prefix))[0] for prefix in prefixes]
            return np.log(np.concatenate(last).astype(np.float64) + 1e-30)
        logits = [session.run([name], make_feeds(session, row[None]))[0][0] for row in self.inputs]
        rows = np.concatenate([own[3:-1:6] if self.is_masked else own[:-1] for own in logits])
        rows -= rows.max(-1, keepdims=True)
        return rows - np.log(np.exp(rows).sum(-1, keepdims=True, dtype=np.float64))

    def scores(self, predicted: Any, reference: Any) -> dict[str, float]:
        truth = (self.tokens[:, 3:-1:6] if self.is_masked else self.tokens[:, 1:]).ravel()
        scores = {
            "KL": float((np.exp(reference) * (reference - predicted)).sum(-1).mean()),
            "top-1": float((predicted.argmax(-1) == reference.argmax(-1)).mean()),
        }
        if len(truth) == len(predicted):
            scores["perplexity"] = float(np.exp(-predicted[np.arange(len(truth)), truth].mean()))
        return scores


def make_feeds(session: ort.InferenceSession, ids: Any, cache: list[Any] | None = None) -> Feeds:
    """`cache` is what an earlier run returned after its logits."""
    past, earlier = cache[0].shape[-2] if cache else 0, iter(cache or [])
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((1, past + ids.shape[1]), np.int64),
        "position_ids": np.arange(past, past + ids.shape[1])[None],
        "token_type_ids": np.zeros_like(ids),
    }
    result = {}
    for value in session.get_inputs():
        if value.name in known:
            # ONNX Runtime's optimizer changes the type of BERT's inputs.
            result[value.name] = known[value.name].astype(value.type[len("tensor(") : -1])
        elif cache:
            result[value.name] = next(earlier)
        else:
            shape = [size if isinstance(size, int) else 1 for size in value.shape]
            result[value.name] = np.zeros([*shape[:-2], 0, shape[-1]], np.float32)
    return result


def make_short_feeds(session: ort.InferenceSession, ids: Any) -> Feeds:
    """One token on the cache of the others, or 16 tokens for a model without a cache."""
    if len(session.get_outputs()) == 1:
        return make_feeds(session, ids[:, :16])
    cache = session.run(None, make_feeds(session, ids[:, :-1]))[1:]
    return make_feeds(session, ids[:, -1:], cache)
