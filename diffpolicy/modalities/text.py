"""The task's text on its way into a policy."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from diffpolicy.models.encoders.sentences import embed_sentences
from diffpolicy.policy.spec import PolicySpec, TextSpec
from diffpolicy.utils.errors import require

MAX_SAVED_SENTENCES = 256
MAX_SENTENCE_LENGTH = 4000


def describe_text(model: str, sentences: Sequence[str]) -> TextSpec:
    """Saves the first sentences' embeddings, so that the policy needs no sentence encoder for them."""
    saved = sentences[:MAX_SAVED_SENTENCES]
    rows = embed_sentences(model, saved).numpy().astype("<f4")
    known = {sentence: b64encode(row.tobytes()).decode() for sentence, row in zip(saved, rows, strict=True)}
    return TextSpec(size=rows.shape[1], known=known)


def embed(spec: PolicySpec, key: str, sentences: Sequence[str]) -> Tensor:
    """(len(sentences), size). Only a sentence that the policy has not saved loads the sentence encoder."""
    require(
        max(map(len, sentences)) <= MAX_SENTENCE_LENGTH, f"'{key}' is longer than {MAX_SENTENCE_LENGTH} characters."
    )
    known = spec.texts[key].known
    new = tuple(dict.fromkeys(sentence for sentence in sentences if sentence not in known))
    rows = dict(zip(new, _embed_new(spec.text.model, new), strict=True)) if new else {}
    return torch.from_numpy(
        np.stack([rows[s] if s in rows else np.frombuffer(b64decode(known[s]), "<f4") for s in sentences])
    )


@lru_cache(maxsize=16)
def _embed_new(model: str, sentences: tuple[str, ...]) -> np.ndarray:
    return embed_sentences(model, sentences).numpy()
