"""A checkpoint's tokenizer: text to ids, and each id to the bytes that it stands for."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from atomlike import hub
from atomlike.errors import ConfigError

# Byte-level vocabularies spell printable bytes as themselves, and the rest as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + i): b for i, b in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# The library never evicts from its word cache, so its default of 10,000 looks like a slow leak as it fills.
_CACHED_WORDS = 4096
_OTHER_FORMATS = ("tokenizer_config.json", "tokenizer.model", "vocab.json")
_NEEDS_EXTRA = "no tokenizer.json; pip install 'atomlike[remote-code]' to read its tokenizer"


class Tokenizer(ABC):
    size: int
    added: dict[str, int]  # the added tokens, which are matched whole before the vocabulary is used
    special_ids: frozenset[int]  # the added tokens that `skip_special_tokens` hides
    named: dict[str, str]  # bos_token and the like, for templates
    # Some tokenizer classes render chats in code and have no template.
    own_chat_renderer: Callable[..., str] | None = None
    closes_with_eos = False  # whether tokenizer_config.json sets add_eos_token
    _byte_level: bool

    def __init__(self) -> None:
        self._bytes = {token: text.encode() for text, token in self.added.items()}
        self._anchor = self.encode("a")
        self._anchor_text = self.decode(self._anchor)

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    def spelling(self, token: int) -> str | None: ...

    @cached_property
    def strips_first_space(self) -> bool:
        """Whether decoding drops a space at the start of a text, as it does for sentencepiece."""
        ids = self.encode_tail(" a")
        return b"".join(map(self.token_bytes, ids)) == b" a" and self.decode(ids) == "a"

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that `add_special_tokens` puts before and after a text."""
        ids, count = self.encode("a", add_special_tokens=True), len(self._anchor)
        start = next(i for i in range(len(ids) + 1) if ids[i : i + count] == self._anchor)
        return ids[:start], ids[start + count :]

    @property
    def added_for_embedding(self) -> tuple[list[int], list[int]]:
        """`added_around`, with the closing EOS that some checkpoints ask for only by `add_eos_token`."""
        before, after = self.added_around
        if self.closes_with_eos and not after and (eos := self.named.get("eos_token", "")) in self.added:
            after = [self.added[eos]]
        return before, after

    def encode_tail(self, text: str) -> list[int]:
        """Encode text that follows other text, without the leading space that some tokenizers add."""
        lead, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that `token` adds in the middle of a text. Ids that only pad the embedding have none."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._find_bytes(token)
        return known

    def token_name(self, token: int) -> str:
        """How logprobs show a token. Parts of characters are spelt out, so that they stay distinct."""
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _find_bytes(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if spelling is None:
            return b""
        if self._byte_level and all(char in _BYTE_OF for char in spelling):
            return bytes(_BYTE_OF[char] for char in spelling)
        if byte := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token]).removeprefix(self._anchor_text).encode()


class _FastTokenizer(Tokenizer):
    def __init__(self, inner: tokenizers.Tokenizer, named: dict[str, str]) -> None:
        inner.no_truncation()
        inner.no_padding()
        if hasattr(inner.model, "_resize_cache"):
            inner.model._resize_cache(_CACHED_WORDS)
        self._inner = inner
        added = inner.get_added_tokens_decoder()
        self.size = inner.get_vocab_size()
        self.added = {entry.content: token for token, entry in added.items()}
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.named = named
        self._byte_level = b'"ByteLevel"' in _serialized(inner.decoder)
        super().__init__()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call keeps no offsets and releases the GIL.
        return self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._inner.decode(ids, skip_special_tokens=skip_special_tokens)

    def spelling(self, token: int) -> str | None:
        return self._inner.id_to_token(token)


class _PythonTokenizer(Tokenizer):
    """A tokenizer written in Python, such as the tiktoken wrapper that Kimi checkpoints bring."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        added = inner.added_tokens_decoder
        self.size = len(inner)
        self.added = {entry.content: token for token, entry in added.items()}
        marked = (token for token, entry in added.items() if entry.special)
        self.special_ids = frozenset([*marked, *inner.all_special_ids])
        self.named = _named(inner.special_tokens_map)
        self._byte_level = hasattr(inner, "byte_decoder")
        if not inner.apply_chat_template.__module__.startswith("transformers."):
            self.own_chat_renderer = self._render
        super().__init__()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._inner(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        hidden = self.special_ids if skip_special_tokens else ()
        return self._inner.decode([token for token in ids if token < self.size and token not in hidden])

    def spelling(self, token: int) -> str | None:
        return self._inner.convert_ids_to_tokens(token) if token < self.size else None

    def _render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        return self._inner.apply_chat_template(messages, **{**variables, "tokenize": False})


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            settings |= hub.read_json(folder / name)
    return settings


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Tokenizer:
    settings = tokenizer_settings(folder)
    if (folder / "tokenizer.json").is_file():
        tokenizer = _load_json(folder, settings)
    else:
        tokenizer = _load_through_transformers(folder, trust_remote_code)
    tokenizer.closes_with_eos = settings.get("add_eos_token") is True
    return tokenizer


def _load_json(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    path, named = folder / "tokenizer.json", _named(settings)
    try:
        inner = tokenizers.Tokenizer.from_file(str(path))
        _add_declared_tokens(inner, settings.get("added_tokens_decoder") or {}, named)
        _follow_tokenizer_class(inner, settings, folder)
        return _FastTokenizer(inner, named)
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise ConfigError(f"cannot read {path}: {error}") from None


def _named(settings: dict[str, Any]) -> dict[str, str]:
    values = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()
    }
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _add_declared_tokens(
    inner: tokenizers.Tokenizer, declared: dict[str, Any], named: dict[str, str]
) -> None:
    """Some checkpoints list added tokens in tokenizer_config.json alone."""
    entries = [declared[token] for token in sorted(declared, key=int)]
    entries += [
        {"content": text, "special": True, "normalized": False}
        for text in named.values()
        if inner.token_to_id(text) is not None
    ]
    present = {entry.content for entry in inner.get_added_tokens_decoder().values()}
    for entry in entries:
        if entry["content"] not in present:
            present.add(entry["content"])
            inner.add_tokens([tokenizers.AddedToken(**{k: v for k, v in entry.items() if k != "__type"})])


def _follow_tokenizer_class(inner: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """Match `transformers`, which takes a Llama's pre-tokenizer from its class and not from the file.

    The two differ only in spaces: before a digit (GPT-2's class), or after a special token (Llama's).
    """
    config = hub.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if config.get("model_type") != "llama":
        return
    if name == "GPT2Tokenizer" and b'"Digits"' in _serialized(inner.pre_tokenizer):
        prefix = bool(settings.get("add_prefix_space"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    elif name == "LlamaTokenizer" and b'"ByteFallback"' in _serialized(inner.decoder):
        scheme = "always" if settings.get("legacy") else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        inner.normalizer = None
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _serialized(step: Any) -> bytes:
    return b"" if step is None else step.__getstate__()


def _load_through_transformers(folder: Path, trust_remote_code: bool) -> Tokenizer:
    if not any((folder / name).is_file() for name in _OTHER_FORMATS):
        if (folder / "tekken.json").is_file():
            raise ConfigError(
                f"{folder} has its tokenizer only in Mistral's tekken.json, which is not read; "
                "pass --tokenizer with a copy of the model that has tokenizer.json and a chat template"
            )
        raise ConfigError(f"{folder} has no tokenizer; pass --skip-tokenizer-init to serve token ids only")
    if "AutoTokenizer" in json.dumps(tokenizer_settings(folder).get("auto_map")) and not trust_remote_code:
        raise ConfigError(
            f"{folder} has no tokenizer.json, and its tokenizer is code that comes with the checkpoint; "
            "pass --trust-remote-code to run it, or --skip-tokenizer-init"
        )
    try:
        from transformers import AutoTokenizer  # This import takes seconds, so other checkpoints avoid it.
        from transformers.utils import is_protobuf_available, is_sentencepiece_available
    except ImportError:
        raise ConfigError(f"{folder} has {_NEEDS_EXTRA}") from None
    try:
        inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if len(inner) <= len(inner.added_tokens_decoder):
            raise ValueError("its vocabulary file is missing; --skip-tokenizer-init serves token ids only")
        if hasattr(inner, "backend_tokenizer"):
            return _FastTokenizer(inner.backend_tokenizer, _named(inner.special_tokens_map))
        return _PythonTokenizer(inner)
    except Exception as error:  # The checkpoint's own code may raise anything.
        # Without these two, `transformers` takes the file for tiktoken's, and fails to parse a line of it.
        can_read = is_sentencepiece_available() and is_protobuf_available()
        if (folder / "tokenizer.model").is_file() and not can_read:
            raise ConfigError(f"{folder} has a tokenizer.model and {_NEEDS_EXTRA}") from None
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from None
