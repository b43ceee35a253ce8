"""A sentencepiece vocabulary spells a text's first word with a space, which is no part of a chat's reply."""

import io
import json
import shutil

import pytest

from atomlike import SamplingParams
from atomlike.errors import ConfigError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.output_processor import OutputProcessor
from atomlike.frontend.tokenizer_bundle import TokenizerBundle
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.text.chat import load_template
from atomlike.text.tokenizer import load_tokenizer
from tests.server.tools import HELLO, worker_info
from tests.support import pd
from tests.support.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, tiny
from tests.text import vocabularies

CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("vocabulary", "options", "written", "read"),
    [
        (vocabularies.sentencepiece, {}, " a b", "a b"),
        (vocabularies.sentencepiece, {}, "  a", " a"),
        (vocabularies.sentencepiece, {}, "é a", "é a"),
        (vocabularies.sentencepiece, {}, "<s>a", "a"),  # It is encoded as a hidden token and then " a".
        (vocabularies.sentencepiece, CONTINUED, " a b", " a b"),
        (vocabularies.sentencepiece, {"choice": [" a b"]}, " a b", " a b"),
        (vocabularies.sentencepiece, None, " a b", " a b"),  # This is a completion.
        (vocabularies.byte_level, {}, " a b", " a b"),
    ],
)
def test_only_the_space_that_opens_a_new_text_is_dropped(tmp_path, vocabulary, options, written, read):
    tokenizer = vocabulary(tmp_path, chat_template=CHAT_TEMPLATE)
    bundle = TokenizerBundle(tmp_path, tokenizer, load_template(tmp_path, tokenizer), None, None)
    inputs, messages = InputProcessor(bundle, worker_info()), [*HELLO, {"role": "assistant", "content": "c"}]
    if options is None:
        processed = inputs.process_prompt("c", SamplingParams(), {})
    else:
        processed = inputs.process_chat(messages if options is CONTINUED else HELLO, None, options)
    processor = OutputProcessor(processed, None, tokenizer, ())
    updates = [
        processor._read(EngineCoreOutput(0, [token]), None) for token in tokenizer.encode_tail(written)
    ]
    assert "".join(update.text for update in updates) == read


@pytest.fixture
def checkpoint(tmp_path):
    """A model whose only vocabulary file is tokenizer.model, and the library's own reading of that file."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            ["the keeper of the lighthouse trims the lamp at dusk, and then he sleeps"] * 9
        ),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_a_checkpoint_with_only_tokenizer_model_loads(checkpoint):
    folder, oracle = checkpoint
    text = "the  keeper's lamp\n is é"
    assert load_tokenizer(folder).encode(text, add_special_tokens=True) == oracle.encode(text, add_bos=True)


def test_an_install_that_cannot_read_it_is_told_what_to_add(checkpoint, monkeypatch):
    (checkpoint[0] / "tokenizer.model").write_bytes(b"\x0a\x0e not a line of tiktoken's")
    monkeypatch.setattr("transformers.utils.is_sentencepiece_available", lambda: False)
    with pytest.raises(ConfigError, match=r"has a tokenizer.model .*pip install 'atomlike\[remote-code\]'"):
        load_tokenizer(checkpoint[0])


@pytest.mark.slow
def test_no_chat_route_opens_with_a_space_even_when_resumed(checkpoint):
    folder, oracle = checkpoint
    the = oracle.piece_to_id("▁the")
    common = {"temperature": 0, "logit_bias": {the: 100}, "return_token_ids": True}
    chat = {"messages": HELLO, "max_tokens": 3}
    routes = {
        "/v1/chat/completions": (
            chat,
            lambda reply: reply["choices"][0]["message"]["content"],
            lambda event: event["choices"][0]["delta"].get("content", ""),
        ),
        "/v1/messages": (
            chat,
            lambda reply: reply["content"][0]["text"],
            lambda event: event.get("delta", {}).get("text", ""),
        ),
        "/v1/responses": (
            {"input": "Hello", "max_output_tokens": 3},
            lambda reply: reply["output"][0]["content"][0]["text"],
            lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
        ),
    }
    with pd.server(folder) as server:
        for path, (body, whole, part) in routes.items():
            assert whole(server.json(path, common | body)) == "the the the"
            for sent, rest in (([], "the the the"), ([the], " the the")):
                events = server.stream(path, common | body | {"resume_token_ids": [sent]})
                assert "".join(map(part, events)) == rest
        completion = server.json("/v1/completions", common | {"prompt": "at", "max_tokens": 2})
        assert completion["choices"][0]["text"] == " the the"
