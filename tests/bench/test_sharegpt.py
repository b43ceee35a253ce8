import json

import pytest
from tokenizers import Tokenizer

from atomlike.bench.settings import Workload
from atomlike.bench.sharegpt import read_sharegpt
from atomlike.bench.vocabulary import Vocabulary, choose_vocabulary
from atomlike.bench.workloads import make_conversations
from atomlike.cli import main
from atomlike.errors import ConfigError
from tests.support.checkpoints import tiny

# The tiny tokenizer has a token for each capital letter, so a text of those has as many tokens as characters.
FIT = {"A" * 4: 4, "B" * 1024: 1024, "C" * 30: 7}  # the reply's length, by prompt
UNFIT = {"D" * 3: 9, "E" * 9: 3, "F" * 1025: 9, "G" * 1000: 1049}


def record(*texts, key="conversations", text_key="value"):
    return {"id": "x", key: [{"from": "human", text_key: text} for text in texts]}


@pytest.fixture
def path(tmp_path):
    records = [record(prompt, "R" * length, "a later turn") for prompt, length in (FIT | UNFIT).items()]
    (file := tmp_path / "chats.json").write_text(
        json.dumps([*records, record("ALONE"), record(), {"id": "y"}])
    )
    return file


def sampled(path, vocabulary=None, **settings):
    workload = Workload(dataset_name="sharegpt", dataset_path=str(path), **settings)
    vocabulary = vocabulary or choose_vocabulary(str(tiny("llama")), None, ids=workload.token_ids, chat=False)
    turns = [conversation.turns[0] for conversation in make_conversations(workload, vocabulary)]
    return [(turn.passages[0].content, turn.output_len) for turn in turns]


def test_the_first_two_turns_are_sampled_within_vllms_limits(path, caplog):
    assert dict(sampled(path, num_prompts=3)) == FIT and "repeat" not in caplog.text
    assert len(repeated := sampled(path, num_prompts=8)) == 8 and dict(repeated) == FIT
    assert "only 3 conversations fit" in caplog.text
    assert sampled(path, num_prompts=3, seed=1) == sampled(path, num_prompts=3, seed=1)
    assert len({sampled(path, num_prompts=1, seed=seed)[0] for seed in range(8)}) > 1


def test_the_lengths_can_be_set(path):
    assert dict(sampled(path, sharegpt_output_len=2)) == dict.fromkeys([*FIT, "E" * 9, "G" * 1000], 2)
    assert dict(sampled(path, sharegpt_context_len=4000)) == FIT | {"F" * 1025: 9, "G" * 1000: 1049}
    with pytest.raises(ConfigError, match=r"no conversation in .* at most 7 in all"):
        sampled(path, sharegpt_context_len=7)


def test_token_ids_need_a_tokenizer_and_lengths_do_not(path, caplog):
    ids = Tokenizer.from_file(str(tiny("llama") / "tokenizer.json")).encode("AAAA").ids
    assert sampled(path, token_ids=True, sharegpt_context_len=8, num_prompts=1) == [(ids, 4)]
    assert dict(sampled(path, Vocabulary([0]))) == {"B" * 1024: 256, "G" * 1000: 263}
    assert "estimated" in caplog.text
    with pytest.raises(ConfigError, match="--tokenizer"):
        sampled(path, Vocabulary([0]), token_ids=True)


def test_other_spellings_of_the_file_read_alike(tmp_path):
    texts = [("Où\u2028est-il ?", "Ici."), ("[1]", "")]
    usual = [record(*pair) for pair in texts]
    other = [record(*texts[0], key="conversation"), record(texts[1][0], None, text_key="content")]
    for content in (
        "\ufeff\n" + json.dumps(usual, indent=2).replace("\n", "\r\n"),
        "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in usual) + "\n",
        json.dumps(other),
    ):
        (tmp_path / "file").write_bytes(content.encode())
        assert read_sharegpt(tmp_path / "file") == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no conversation of two turns"),
        (b'{"timestamp": 0, "input_length": 5}', "no conversation of two turns; expected ShareGPT records"),
        (b'[{},\n{"conversations": [', "file:2: .*expected a JSON array"),
        (b"{}\n\n{oops}", "file:3: "),
        (b'[{}, {"conversations": ["Hi", "Ho"]}]', "record 2: expected ShareGPT records"),
        (b'[{"conversations": [{"value": 5}]}]', "record 1: a turn's value must be a string"),
        (b"\xff\xfe[\x00", "as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_sharegpt(tmp_path / "file")


def test_the_command_sends_the_files_prompts(scripted, tmp_path):
    (tmp_path / "file").write_text(json.dumps([record("HALF \ud83d", "R" * 6)]))
    flags = f"--base-url {scripted.url} --backend openai-chat --tokenizer {tiny('llama')} --num-prompts 1"
    assert main(f"bench {flags} --dataset-name sharegpt --dataset-path {tmp_path / 'file'}".split()) == 0
    [body] = scripted.bodies
    assert (body["messages"], body["max_tokens"]) == ([{"role": "user", "content": "HALF \ufffd"}], 6)
