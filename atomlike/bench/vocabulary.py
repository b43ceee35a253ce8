"""Random prompts of a chosen length in tokens."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from atomlike import hub
from atomlike.deploy.words import WORDS
from atomlike.errors import ConfigError

Content = str | list[int]
_MIN_WORDS = 32
_MAX_WORDS = 4096
_ANY_VOCABULARY = range(16, 128)  # ids that even a byte-level model has, past the usual special ones

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """What prompts are drawn from: ids, or words with a leading space that are one token in any order."""

    pieces: Sequence[str] | Sequence[int]
    tokenizer: Tokenizer | None = None  # the one that the pieces come from, if any

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self.pieces, dtype=object)

    def draw(self, rng: np.random.Generator, tokens: int) -> Content:
        chosen = self._table[rng.integers(len(self.pieces), size=tokens)].tolist()
        return "".join(chosen) if isinstance(self.pieces[0], str) else chosen


def choose_vocabulary(model: str, tokenizer: str | None, *, ids: bool, chat: bool) -> Vocabulary:
    """Use `tokenizer`'s words, or those of `model`'s own if that is on this machine, or else common ones."""
    if ids and chat:
        raise ConfigError("a chat endpoint takes no token ids; use /v1/completions")
    common = Vocabulary([" " + word for word in WORDS])
    file = _named_file(tokenizer) if tokenizer else _local_file(model)
    if file is None:
        if ids:
            return Vocabulary(_ANY_VOCABULARY)
        logger.info("no tokenizer for %s is here, so each common English word is taken as one token", model)
        return common
    try:
        loaded = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise ConfigError(f"cannot read {file}: {error}") from None
    loaded.no_truncation()
    loaded.no_padding()
    ordinary = sorted(set(loaded.get_vocab().values()) - set(loaded.get_added_tokens_decoder()))
    if ids:
        return Vocabulary(ordinary[:_MAX_WORDS], loaded)
    words = _whole_words(loaded, ordinary[:_MAX_WORDS])
    if len(words) >= _MIN_WORDS:
        return Vocabulary(words, loaded)
    if chat:
        logger.warning("%s has few whole words, so random prompts will be longer than asked", file)
        return Vocabulary(common.pieces, loaded)
    logger.info("%s has few whole words, so random prompts are sent as token ids", file)
    return Vocabulary(ordinary[:_MAX_WORDS], loaded)


def _whole_words(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    spelt = {token: " " + tokenizer.decode([token]).strip() for token in ids}
    return [
        word
        for token, word in spelt.items()
        if re.fullmatch(" [a-z]{2,}", word)
        and tokenizer.encode(word * 3, add_special_tokens=False).ids[-2:] == [token, token]
    ]


def _named_file(tokenizer: str) -> Path:
    path = Path(tokenizer).expanduser()
    if path.is_file():
        return path
    return (path if path.is_dir() else hub.locate(tokenizer)) / "tokenizer.json"


def _local_file(model: str) -> Path | None:
    """Find the model's tokenizer on this machine. The name may not be a hub id, so the hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    if (file := Path(model).expanduser() / "tokenizer.json").is_file():
        return file
    try:
        cached = try_to_load_from_cache(model, "tokenizer.json")
    except ValueError:
        return None
    return Path(cached) if isinstance(cached, str) else None
