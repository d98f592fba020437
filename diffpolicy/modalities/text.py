"""The task's instruction, embedded by a frozen sentence encoder."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diffpolicy.config.design import PolicyDesign, Shape, Width
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.modality import Modality
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import without_folders
from diffpolicy_client.alerts import INSTRUCTION, Alert
from diffpolicy_client.inputs import blank_instruction

if TYPE_CHECKING:
    from torch import nn

    from diffpolicy.data.tables import Table

MAX_SAVED_SENTENCES = 256
MAX_SENTENCE_LENGTH = 4000
UNRELATED = 0.3  # a cosine. With the default model, paraphrases lie above 0.4 and other chores mostly below 0.25


@MODALITIES.register("text")
class Text(Modality):
    """`known` has training sentences' embeddings, as little-endian float32 in base64. Only others load the encoder.

    With `gates`, the sentence has fixed features, which also scale the observation MLP's inputs. Policies of
    versions 2 and 3 learnt the features, and have no gates. The `forgotten` sentences are those that a fine-tune on a
    new task had no data for.
    """

    priority, group, inherited = -1, "vectors", ("known", "gates")

    def __init__(
        self,
        key: str,
        design: PolicyDesign,
        size: Width,
        known: dict[str, str],
        gates: bool = False,
        forgotten: Sequence[str] = (),
    ) -> None:
        super().__init__(key, design, ())
        self.tensor_shape, self.normalizer_shape, self.model = (size,), None, design.text.model
        self.summary = f"a sentence, embedded by {without_folders(self.model)}"
        self.known = {sentence: _decode(sentence, stored, size) for sentence, stored in known.items()}
        self.instructions = [sentence for sentence in known if sentence.strip() and sentence not in forgotten]
        # Of very many sentences only the commonest are saved, and the network has learnt to read any.
        self._choices = list(known) if len(known) < MAX_SAVED_SENTENCES else []
        self._rows = np.array([self.known[sentence] for sentence in self._choices], np.float32).reshape(-1, size)
        self._gates, self._forgotten, self._last_reworded = gates, forgotten, ""

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        return info.dtype.kind in "UT" and not info.shape

    @classmethod
    def describe(cls, source: EpisodeSource, key: str, episodes: Sequence[int], design: PolicyDesign) -> dict[str, Any]:
        saved = _commonest_first(_read_all(source, key, episodes))[:MAX_SAVED_SENTENCES]
        try:
            rows = _embed(design.text.model, tuple(saved)).astype("<f4")
        except UserError as error:
            raise UserError(f"{error}\nOr train without the text: leave '{key}' out of data.obs_keys.") from error
        known = {sentence: b64encode(row.tobytes()).decode() for sentence, row in zip(saved, rows, strict=True)}
        return {"size": rows.shape[1], "known": known, "gates": True}

    @classmethod
    def continued(
        cls, described: dict[str, Any], before: dict[str, Any], source: EpisodeSource, key: str, episodes: Sequence[int]
    ) -> dict[str, Any]:
        arguments = super().continued(described, before, source, key, episodes)
        if not before.get("known") or len(arguments["known"]) >= MAX_SAVED_SENTENCES:  # then not all are saved
            return arguments
        displaced = before["known"] if has_new_task(before, source, key, episodes) else before.get("forgotten", ())
        return arguments | {"forgotten": [sentence for sentence in displaced if sentence not in described["known"]]}

    def table(self, source: EpisodeSource, episodes: Sequence[int], cache_dir: Path | None) -> Table:
        from diffpolicy.data.tables import MemoryTable

        texts = _read_all(source, self.key, episodes)
        numbers = {sentence: number for number, sentence in enumerate(_commonest_first(texts))}
        rows = self.embed(list(numbers))
        if self._choices:
            rows = self._rows[[np.square(self._rows - row).sum(1).argmin() for row in rows]]
        return MemoryTable(np.array([numbers[text] for text in texts], np.int64), lookup=rows)

    def embed(self, sentences: Sequence[str]) -> np.ndarray:
        """(len(sentences), size)."""
        longest = max(map(len, sentences))
        require(longest <= MAX_SENTENCE_LENGTH, f"'{self.key}' is longer than {MAX_SENTENCE_LENGTH} characters.")
        new = tuple(dict.fromkeys(sentence for sentence in sentences if sentence not in self.known))
        rows = self.known | dict(zip(new, _embed(self.model, new), strict=True)) if new else self.known
        return np.stack([rows[sentence] for sentence in sentences])

    def convert(self, given: np.ndarray, leading: Shape) -> np.ndarray:
        """Sentences or their embeddings. With a history, one may stand for each row, or for all."""
        if given.dtype.kind in "USO":
            sentences = [text.decode() if isinstance(text, bytes) else text for text in given.flat]
            require(all(isinstance(text, str) for text in sentences), f"'{self.key}' must be text.")
            for sentence in sentences:
                require(not (fault := blank_instruction(self.key, sentence, self.instructions)), fault)
            given = self.embed(sentences).reshape(*given.shape, -1)
        require(given.ndim, f"'{self.key}' must be text.")
        if leading and given.ndim < 3:
            rows = leading[0] if given.ndim == 1 else 1
            given = np.tile(given.reshape(-1, 1, given.shape[-1]), (rows, leading[1], 1))
        return super().convert(given, leading)

    def alerts(self, values: np.ndarray) -> list[Alert]:
        if not self._choices:
            return []
        distances = np.square(self._rows - values).sum(1)
        nearest = self._choices[distances.argmin()]
        if 1 - distances.min() / 2 < UNRELATED:
            message = f"'{self.key}' is unlike any instruction in training. The policy takes it for {nearest!r}."
            return [Alert(INSTRUCTION, self.key, message)]
        if nearest in self._forgotten:
            message = (
                f"The policy was fine-tuned on a new task without demonstrations of {nearest!r}, and may have "
                "forgotten it. Use the policy that it started from, or fine-tune with them in data.more_paths."
            )
            return [Alert(INSTRUCTION, self.key, message)]
        if distances.min() and nearest != self._last_reworded:
            self._last_reworded = nearest
            log.info(f"The policy takes this instruction for {nearest!r}.")
        return []

    def new_encoder(self) -> nn.Module:
        import torch

        from diffpolicy.models.encoders.sentences import SentenceProjection

        projection = SentenceProjection(torch.tensor(self._rows))
        if self._gates and self.known:
            projection.fix(torch.tensor(np.stack(list(self.known.values()))))
        return projection

    def check_fine_tune(self, old: Any) -> None:
        require(self.model == old.model, f"The policy in init_from reads text through text.model={old.model}. Keep it.")

    def server_metadata(self) -> dict[str, Any]:
        return {"shape": [], "dtype": "str", "sentences": self.instructions}

    def export_metadata(self, entries: dict[str, Any]) -> None:
        entries["sentence_model"] = without_folders(self.model)
        rows = {text: row.tolist() for text, row in self.known.items() if text not in self._forgotten}
        entries.setdefault("sentences", {})[self.key] = rows

    def example(self, random: np.random.Generator, leading: Shape) -> np.ndarray:
        return super().example(random, leading) / self.tensor_shape[0] ** 0.5


def has_new_task(saved: dict[str, Any], source: EpisodeSource, key: str, episodes: Sequence[int]) -> bool:
    """Whether an episode begins with an instruction that a policy with those `saved` arguments has yet to learn."""
    learnt = saved["known"].keys() - set(saved.get("forgotten", ()))
    return any(str(source.read(key, episode, 0, 1)[0]) not in learnt for episode in episodes)


def _read_all(source: EpisodeSource, key: str, episodes: Sequence[int]) -> list[str]:
    return [str(text) for e in episodes for text in source.read(key, e, 0, source.episode_lengths[e])]


def _commonest_first(texts: Sequence[str]) -> list[str]:
    return [sentence for sentence, _ in Counter(texts).most_common()]


def _decode(sentence: str, stored: str, size: int) -> np.ndarray:
    content = b64decode(stored)
    is_whole = len(content) == 4 * size and np.isfinite(np.frombuffer(content, "<f4")).all()
    require(is_whole, f"The saved embedding of {sentence!r:.80} is not {size} numbers.")
    return np.frombuffer(content, "<f4")


@lru_cache(maxsize=16)
def _embed(model: str, sentences: tuple[str, ...]) -> np.ndarray:
    from diffpolicy.models.encoders.sentences import embed_sentences

    return embed_sentences(model, sentences).numpy()
