"""Reads a ShareGPT file, and samples requests from it by the rules of vLLM's benchmark."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atomlike.bench.settings import Workload
from atomlike.bench.vocabulary import Content, Vocabulary
from atomlike.errors import ConfigError
from atomlike.frontend.input_processor import replace_surrogates

_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS = 4, 1024, 2048
_CHARACTERS_PER_TOKEN = 4  # This is about right for English.
_EXPECTED = 'expected ShareGPT records, such as {"conversations": [{"from": "human", "value": "Hi"}, ...]}'

logger = logging.getLogger(__name__)


class Exchange(NamedTuple):
    prompt: Content
    input_len: int
    output_len: int


def sample_exchanges(
    workload: Workload, count: int, vocabulary: Vocabulary, rng: np.random.Generator
) -> list[Exchange]:
    """Each is a conversation's first turn, with the length of its second as the length of the reply."""
    pairs, tokenizer = read_sharegpt(Path(workload.dataset_path or "")), vocabulary.tokenizer
    if tokenizer is None and workload.token_ids:
        raise ConfigError("--token-ids needs --tokenizer, to turn a ShareGPT file's prompts into ids")
    if tokenizer is None:
        logger.warning("lengths are estimated from the number of characters; --tokenizer makes them exact")

    def length(text: str) -> int:
        return len(tokenizer.encode(text)) if tokenizer else -(-len(text) // _CHARACTERS_PER_TOKEN)

    max_total = workload.sharegpt_context_len or _MAX_TOTAL_TOKENS
    max_prompt = workload.sharegpt_context_len or _MAX_PROMPT_TOKENS
    found: list[Exchange] = []
    for index in rng.permutation(len(pairs)):
        prompt, reply = map(replace_surrogates, pairs[index])
        input_len, output_len = length(prompt), workload.sharegpt_output_len or length(reply)
        is_too_short = input_len < _MIN_TOKENS or (
            output_len < _MIN_TOKENS and not workload.sharegpt_output_len
        )
        if is_too_short or input_len > max_prompt or input_len + output_len > max_total:
            continue
        content = tokenizer.encode(prompt).ids if tokenizer and workload.token_ids else prompt
        found.append(Exchange(content, input_len, output_len))
        if len(found) == count:
            return found
    if not found:
        raise ConfigError(
            f"no conversation in {workload.dataset_path} has a prompt of {_MIN_TOKENS} to {max_prompt} "
            f"tokens and a reply of at least {_MIN_TOKENS}, with at most {max_total} in all"
        )
    logger.warning("only %d conversations fit, so some repeat and will hit the prefix cache", len(found))
    return [found[index % len(found)] for index in range(count)]


def read_sharegpt(path: Path) -> list[tuple[str, str]]:
    """The first two turns of each conversation that has two."""
    pairs = []
    for number, record in enumerate(_records(path), start=1):
        try:
            turns = record.get("conversations") or record.get("conversation") or []
            texts = [turn["value"] if "value" in turn else turn["content"] for turn in turns[:2]]
        except (AttributeError, LookupError, TypeError):
            raise ConfigError(f"{path}: record {number}: {_EXPECTED}") from None
        if not all(isinstance(text, str | None) for text in texts):
            raise ConfigError(f"{path}: record {number}: a turn's value must be a string")
        if len(texts) == 2:
            pairs.append((texts[0] or "", texts[1] or ""))
    if not pairs:
        raise ConfigError(f"{path} has no conversation of two turns; {_EXPECTED}")
    return pairs


def _records(path: Path) -> Iterator[Any]:
    """The file is a JSON array, or has a record on each line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {error}") from None
    parts = [text] if text.lstrip().startswith("[") else text.split("\n")
    for first_line, part in enumerate(parts):
        try:
            value = json.loads(part) if part and not part.isspace() else []
        except json.JSONDecodeError as error:
            problem = f"{error.msg}; expected a JSON array, or one record a line"
            raise ConfigError(f"{path}:{first_line + error.lineno}: {problem}") from None
        except RecursionError:
            raise ConfigError(f"{path}:{first_line + 1}: values are nested too deeply") from None
        yield from value if isinstance(value, list) else [value]
