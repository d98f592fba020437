"""Task text as vectors, from a frozen pretrained sentence encoder."""

from collections.abc import Sequence
from functools import cache
from os.path import expanduser
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.utils.errors import UserError, import_extra

MAX_TOKENS = 128
SENTENCES_AT_ONCE = 64
MIN_SPREAD = 1e-3  # below it, there is only one instruction
USABLE_SIZES = 0.5, 2.0  # of features that were fixed for other instructions, where 1 is right


class SentenceProjection(nn.Linear):
    """Embeddings (B,T,size) -> the newest one's features (B,1,F), or those of the nearest of the `known` (K,size).

    Other wording moves an embedding several times as far as another colour or direction does, and along axes that a
    few training sentences teach nothing about. It seldom changes which of them is nearest.
    """

    steps, features = 1, 32
    known: Tensor

    def __init__(self, known: Tensor) -> None:
        super().__init__(known.shape[1], self.features)
        self.register_buffer("known", known, persistent=False)
        self._fixed_for: Tensor | None = None

    @torch.no_grad()
    def fix(self, embeddings: Tensor) -> None:
        """Stop learning, with features that have no mean and unit variance over these embeddings (K,size).

        Instructions that differ in one word have nearly the same embedding. A projection that is learnt leaves them
        so, and the policy goes to the average of the objects that they name.
        """
        features = embeddings @ self.weight.T * self.in_features**0.5
        spread = features.var(0, correction=0).mean().sqrt()
        spread = spread.where(spread > MIN_SPREAD, 1.0)
        self.weight.div_(spread)
        self.bias.copy_(-features.mean(0) / spread)
        self.requires_grad_(False)
        self._fixed_for = embeddings

    @torch.no_grad()
    def fix_again_if_unsuited(self) -> None:
        """After taking another policy's weights, which suit its instructions.

        If those were two wordings of one task, another task's features would be twenty times too large.
        """
        if self._fixed_for is not None:
            size = super().forward(self._fixed_for.to(self.weight) * self.in_features**0.5).square().mean().sqrt()
            if not USABLE_SIZES[0] < size < USABLE_SIZES[1]:
                self.fix(self._fixed_for.to(self.weight))

    def forward(self, embeddings: Tensor) -> Tensor:
        newest = embeddings[:, -1:]
        if len(self.known) and not self.training:  # a dataset's table has known ones already
            # Not by a matrix product, which in half precision would confuse like sentences.
            newest = self.known[(newest[:, :, None] - self.known).square().sum(-1).argmin(-1)]
        # An embedding has unit length, and layers expect entries of unit size.
        return super().forward(newest * self.in_features**0.5)


@torch.no_grad()
def embed_sentences(model: str, sentences: Sequence[str]) -> Tensor:
    """(len(sentences), size): each one's mean token, at unit length. `model` is a hub name or a folder."""
    tokenizer, network = _load(model)
    parts = []
    for start in range(0, len(sentences), SENTENCES_AT_ONCE):
        some = list(sentences[start : start + SENTENCES_AT_ONCE])
        tokens = tokenizer(some, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        states = network(**tokens).last_hidden_state.float()
        weights = tokens["attention_mask"][..., None]
        parts.append((states * weights).sum(dim=1))
    return nn.functional.normalize(torch.cat(parts), dim=-1)


@cache
def _load(model: str) -> tuple[Any, Any]:
    transformers = import_extra("transformers", "pretrained")
    location = expanduser(model)  # noqa: PTH111 (it may be a hub name)
    transformers.logging.disable_progress_bar()  # it would break into ours
    try:
        with torch.random.fork_rng(devices=[]):
            network = transformers.AutoModel.from_pretrained(location, use_safetensors=True, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False), network.eval()
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the sentence encoder '{model}': {str(error).splitlines()[0]}\nSet text.model to a hub name "
            "or a folder with safetensors weights."
        ) from error
