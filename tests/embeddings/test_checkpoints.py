"""What a checkpoint's files say about pooling, its head and its special tokens."""

import json
import shutil

import pytest
from msgspec.structs import replace

from atomlike.config import make_config
from atomlike.errors import ConfigError, RequestError
from atomlike.frontend.embedding_input import EmbeddingInputs, EmbeddingOptions
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import TokenizerBundle, load_bundle
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.token_ids import unpack_ids
from tests.server.tools import worker_info
from tests.support.checkpoints import tiny
from tests.support.embedders import embedder, write_modules
from tests.text import vocabularies

NORMALIZED = ["Pooling", "Normalize"]


def opened(folder, **settings):
    return open_checkpoint(make_config(model=folder, **settings))


def test_a_checkpoint_that_says_nothing_pools_its_last_token_and_normalizes():
    assert opened(tiny("qwen2")).pooling == PoolingParams(method="last", normalize=True)


@pytest.mark.parametrize(
    ("modules", "settings", "method"),
    [
        (NORMALIZED, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "last"),
        (["Pooling"], {"pooling_mode_lasttoken": False, "pooling_mode_mean_tokens": True}, "mean"),
        (["Pooling"], {"embedding_dimension": 72, "pooling_mode": "lasttoken"}, "last"),
        (NORMALIZED, {"pooling_mode": ["mean"]}, "mean"),
        (NORMALIZED, {}, "mean"),
    ],
)
def test_pooling_is_read_in_the_old_and_the_new_format(tmp_path, modules, settings, method):
    write_modules(embedder(tmp_path, "qwen2", "last"), modules, settings)
    assert opened(tmp_path).pooling == PoolingParams(method=method, normalize=modules == NORMALIZED)


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        (["Pooling", "Dense", "Normalize"], {}, "lists Transformer, Pooling, Dense, Normalize; supported"),
        ([], {}, "lists Transformer; supported"),
        (NORMALIZED, {"pooling_mode_cls_token": True}, "pools by cls_token"),
        (NORMALIZED, {"pooling_mode": ["mean", "lasttoken"]}, "pools by mean and lasttoken"),
    ],
)
def test_what_is_lacking_refuses_embeddings_or_else_the_whole_model(tmp_path, modules, settings, message):
    write_modules(embedder(tmp_path / "whole", "qwen2", "last"), modules, settings)
    info = replace(worker_info(), pooling=opened(tmp_path / "whole").pooling)
    inputs = InputProcessor(TokenizerBundle(None, None, None, None, None), info)
    with pytest.raises(RequestError, match=message):
        EmbeddingInputs(inputs, EmbeddingOptions(), "input")
    assert inputs.process_prompt([5], None, {})
    write_modules(embedder(tmp_path / "base", "qwen2", "last", headless=True), modules, settings)
    with pytest.raises(ConfigError, match=message):
        opened(tmp_path / "base")


def test_missing_or_broken_pooling_files_are_named(tmp_path):
    shutil.rmtree(embedder(tmp_path, "qwen2", "last") / "1_Pooling")
    assert "1_Pooling/config.json is missing" in opened(tmp_path).pooling
    (tmp_path / "modules.json").write_text("{}")
    assert "cannot read modules.json" in opened(tmp_path).pooling


@pytest.mark.parametrize("key", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_bidirectional_attention_is_refused(key):
    with pytest.raises(ConfigError, match="asks for bidirectional attention"):
        opened(tiny("qwen2"), hf_overrides=key)


def test_a_head_may_be_absent_only_from_a_checkpoint_for_embeddings(tmp_path):
    causal = {"hf_overrides": {"architectures": ["Qwen3ForCausalLM"]}}  # Qwen3-Embedding says this.
    base = embedder(tmp_path / "base", "qwen3", "last", headless=True)
    assert not opened(base, **causal).has_lm_head
    assert opened(base).tensors.keys() == opened(tiny("qwen3")).tensors.keys() - {"lm_head.weight"}
    (base / "modules.json").unlink()
    assert not opened(base).has_lm_head
    assert opened(base, **causal).has_lm_head  # Loading then reports the missing tensor.
    assert opened(embedder(tmp_path / "tied", "llama", "last", headless=True)).has_lm_head


@pytest.mark.parametrize(
    ("add_eos_token", "options", "wanted"),
    [
        (False, {}, "<s> a b c"),
        (True, {}, "<s> a b c</s>"),
        (True, {"add_special_tokens": False}, " a b c"),
        (True, {"truncate_prompt_tokens": 4}, "<s> a b</s>"),
        (True, {"truncate_prompt_tokens": 4, "truncation_side": "left"}, "<s> c</s>"),
    ],
)
def test_the_token_that_closes_a_text_is_added_and_survives_truncation(
    tmp_path, add_eos_token, options, wanted
):
    tokenizer = vocabularies.sentencepiece(tmp_path, add_eos_token=add_eos_token)
    inputs = InputProcessor(TokenizerBundle(tmp_path, tokenizer, None, None, None), worker_info())
    [processed] = EmbeddingInputs(inputs, EmbeddingOptions(**options), "input").process("a b c")
    assert (
        b"".join(map(tokenizer.token_bytes, unpack_ids(processed.request.prompt).tolist())) == wanted.encode()
    )


def test_a_text_becomes_a_message_if_the_checkpoint_was_saved_so(tmp_path):
    def embedded(settings, **options):
        (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))
        inputs = InputProcessor(bundle, replace(worker_info(), pooling=opened(tmp_path).pooling))
        [processed] = EmbeddingInputs(inputs, EmbeddingOptions(**options), "input").process("ABCD")
        return bundle.tokenizer.decode(unpack_ids(processed.request.prompt).tolist())

    bundle = load_bundle(make_config(model=embedder(tmp_path, "qwen2", "last")))
    message, whole = {"modality_config": {"text": {}, "message": {}}}, "<|im_start|>user\nABCD<|im_end|>\n"
    assert embedded({"max_seq_length": 512}) == embedded(message, add_special_tokens=False) == "ABCD"
    assert embedded(message) == whole
    length = len(bundle.tokenizer.encode(whole))
    assert embedded(message, truncate_prompt_tokens=length - 2) == whole.replace("CD", "")
    prompted = message | {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    assert embedded(prompted) == whole + "<|im_start|>assistant\n"
    with pytest.raises(RequestError, match="do_lower_case"):
        embedded({"do_lower_case": True})
