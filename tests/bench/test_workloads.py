import itertools
import json
import math

import numpy as np
import pytest
from tokenizers import Tokenizer

from atomlike import hub
from atomlike.bench.settings import Workload
from atomlike.bench.vocabulary import Vocabulary, choose_vocabulary
from atomlike.bench.workloads import make_conversations, read_trace
from atomlike.errors import ConfigError
from tests.support.processes import SMOL

IDS = Vocabulary(range(1000))
RECORD = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}


def prompt(turn):
    return [token for passage in turn.passages for token in passage.content]


@pytest.mark.parametrize("model", [SMOL, "a name that is no hub id"])
def test_text_prompts_have_exactly_the_asked_length(model):
    tokenizer = Tokenizer.from_file(str(hub.locate(SMOL) / "tokenizer.json"))
    text = choose_vocabulary(model, None, ids=False, chat=False).draw(np.random.default_rng(0), 5000)
    assert len(tokenizer.encode(text).ids) == 5000


def test_lengths_and_arrivals_follow_the_flags_and_the_seed():
    workload = Workload(num_prompts=2000, random_input_len=10, random_range_ratio=0.8, request_rate=50)
    conversations = make_conversations(workload, IDS)
    assert {len(prompt(c.turns[0])) for c in conversations} == {8, 9, 10}
    gaps = np.diff([c.arrival for c in conversations])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.1)
    assert conversations == make_conversations(workload, IDS)
    first, second = (make_conversations(Workload(num_prompts=1, seed=seed), IDS) for seed in (1, 2))
    assert first != second


def write_trace(path, requests):
    """Conversations in Mooncake's format, where an id names a block of 512 tokens and all that precedes it.

    All open with block 0, a system prompt. A later turn repeats the whole blocks of the turn before it.
    """
    rng, new_ids = np.random.default_rng(0), itertools.count(1)
    prefixes, timestamp, lines = [[0]], 0, []
    for _ in range(requests):
        prefix = prefixes[rng.integers(len(prefixes)) if rng.random() < 0.6 else 0]
        length = 512 * len(prefix) + int(rng.integers(1, 4000))
        hash_ids = [*prefix, *itertools.islice(new_ids, math.ceil(length / 512) - len(prefix))]
        prefixes.append(hash_ids[: length // 512])
        lines.append(RECORD | {"timestamp": timestamp, "input_length": length, "hash_ids": hash_ids})
        timestamp += int(rng.choice([0, 0, 3000]))  # Requests arrive in bursts that share a timestamp.
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_scaled_trace_keeps_its_lengths_times_and_shared_prefixes(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", requests=500)
    workload = Workload(
        dataset_name="mooncake",
        dataset_path=str(trace),
        num_prompts=400,
        trace_length_scale=1 / 64,
        trace_time_scale=0.5,
    )
    texts, repeats = {}, 0
    for record, conversation in zip(read_trace(trace), make_conversations(workload, IDS), strict=False):
        ids = prompt(conversation.turns[0])
        assert len(ids) == round(record.input_length / 64)
        assert conversation.arrival == pytest.approx(record.timestamp / 2000)
        for index, block in enumerate(record.hash_ids[: record.input_length // 512]):
            repeats += block in texts
            text = tuple(ids[index * 8 : index * 8 + 8])
            assert texts.setdefault(block, text) == text
    assert repeats > 400 and len(set(texts.values())) == len(texts)


def test_a_trace_saved_on_windows_and_out_of_order_reads_the_same(tmp_path):
    lines = [json.dumps(RECORD | {"timestamp": 9.0, "note": "late"}), "", json.dumps(RECORD)]
    path = tmp_path / "trace.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [record.timestamp for record in read_trace(path)] == [0, 9]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(RECORD | {"hash_ids": [1]}), "needs 2 hash_ids"),
        (json.dumps(RECORD | {"input_length": -1}), "input_length"),
        ('{"timestamp": 0}', "input_length"),
        (json.dumps(RECORD)[:30], "truncated"),
    ],
)
def test_a_bad_trace_line_is_named(tmp_path, line, cause):
    path = tmp_path / "trace.jsonl"
    path.write_text(json.dumps(RECORD) + "\n" + line)
    with pytest.raises(ConfigError, match=f"trace.jsonl:2: .*{cause}"):
        read_trace(path)
