"""A checkpoint that cannot be served is told what it lacks, and what to use instead."""

import json
import struct

import pytest
import transformers

from atomlike import LLM, hub
from atomlike.cli import main
from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec
from atomlike.text.tokenizer import load_tokenizer
from tests.models.harness import edited, load
from tests.support.checkpoints import tiny

MLX = {"bits": 4, "group_size": 64}


def refusal(config):
    with pytest.raises(ConfigError) as error:
        read_spec(config)
    return str(error.value)


@pytest.mark.parametrize(
    ("model_type", "architecture", "lacks"),
    [
        ("jamba", "JambaForCausalLM", ["Mamba layers"]),
        ("nemotron_h", "NemotronHForCausalLM", ["Mamba layers"]),
        ("gemma2", "Gemma2ForCausalLM", ["soft-capped logits"]),
        ("gemma3n", "Gemma3nForConditionalGeneration", ["AltUp", "embedding for each layer", "KV cache"]),
        ("phimoe", "PhimoeForCausalLM", ["SparseMixer", "LayerNorm"]),
        ("bert", "BertModel", ["bidirectional", "Qwen3-Embedding"]),
        ("t5", "T5ForConditionalGeneration", ["cross-attention"]),
        ("glm5_next", "Glm5NextForConditionalGeneration", ["pooled index keys"]),
        ("gpt2", "GPT2LMHeadModel", ["learned position embeddings"]),
        ("qwen3", "Qwen3ForSequenceClassification", ["scores in place of tokens"]),
    ],
)
def test_an_architecture_is_told_what_it_needs(model_type, architecture, lacks):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    message = refusal(config | {"architectures": [architecture]})
    assert all(words in message for words in [f"{architecture} is not supported", *lacks]), message
    assert "--hf-overrides" not in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"architectures": ["NewForCausalLM"], "model_type": "new", "conv_L_cache": 3},
            "(conv_L_cache is set)",
        ),
        (
            {"architectures": ["LLaMAForCausalLM"]},
            """--hf-overrides '{"architectures": ["LlamaForCausalLM"]}'""",
        ),
        ({"architectures": None, "model_type": "qwen3_moe"}, "nearest name is Qwen3MoeForCausalLM"),
        ({"architectures": ["Qwen9MoeForCausalLM"]}, "is not supported. docs/models.md says how to add"),
        ({"quantization_config": {"load_in_4bit": True}, "_name_or_path": "a/b"}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}, "_name_or_path": "a/b"}, "Serve a/b,"),
        ({"quantization": MLX, "quantization_config": MLX}, "quantized by MLX"),
    ],
)
def test_a_config_is_judged_by_its_keys_and_its_spelling(changes, words):
    assert words in refusal(hub.read_model_config(tiny("llama")) | changes)


def gguf(**general):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    values = {
        "general.tags": struct.pack("<IIQ", 9, 8, 1) + string("chat"),
        "general.n": struct.pack("<II", 4, 1),
    }
    values |= {f"general.{key}": struct.pack("<I", 8) + string(text) for key, text in general.items()}
    return struct.pack("<4sIQQ", b"GGUF", 3, 0, len(values)) + b"".join(
        string(k) + v for k, v in values.items()
    )


GGUF = gguf(**{"base_model.0.repo_url": "https://huggingface.co/the/base"})
ADAPTER = {
    "adapter_config.json": b'{"base_model_name_or_path": "the/base"}',
    "adapter_model.safetensors": b"",
}
CONFIG = {"config.json": b"{}"}


def folder_with(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("files", "path", "words"),
    [
        ({"m.gguf": GGUF}, "m.gguf", "GGUF.*base model, the/base,.*--quantization"),
        ({"Q4_K_M/m.gguf": GGUF} | CONFIG, "", "GGUF.*the/base"),
        ({"m.gguf": GGUF[:40]}, "", "GGUF.*the model that it was made from"),
        ({"blob": GGUF}, "blob", "GGUF.*the/base"),
        (ADAPTER, "", "LoRA.*Merge it into its base model, the/base"),
        ({"adapter_config.json": b"["}, "", "LoRA.*Merge it into the model"),
        ({"params.json": b"{}", "consolidated.safetensors": b""}, "", "consolidated format"),
        ({"pytorch_model-00001-of-00002.bin": b""} | CONFIG, "", r"\.bin files.*save_pretrained"),
        (CONFIG, "config.json", "not a folder; name the folder that holds it"),
    ],
)
def test_llm_says_what_the_files_are(tmp_path, files, path, words):
    with pytest.raises(ConfigError, match=words):
        LLM(folder_with(tmp_path, files) / path)


def test_a_tokenizer_in_mistrals_format_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"tekken\.json.*--tokenizer"):
        load_tokenizer(folder_with(tmp_path, {"tekken.json": b"{}"}))


def test_other_files_do_no_harm_beside_what_is_needed(tmp_path):
    folder = folder_with(tmp_path, {"m.gguf": GGUF, "pytorch_model.bin": b""} | ADAPTER | CONFIG)
    assert hub.resolve(str(folder)) is None  # Dummy weights need only config.json.
    (folder / "model.safetensors").touch()
    assert hub.resolve(str(folder), needs="weights") is None


def recipe_for(model):
    recipe = {"model": {"name": str(model)}, "hardware": {"device": "mi355x"}, "roles": {"unified": {}}}
    (path := model.with_name("recipe.yaml")).write_text(json.dumps({"version": 1} | recipe))
    return path


@pytest.mark.parametrize("command", ["serve", "plan", "doctor"])
@pytest.mark.parametrize(("files", "words"), [({"m.gguf": GGUF}, "GGUF"), (ADAPTER, "LoRA")])
def test_every_command_says_the_same(tmp_path, capsys, command, files, words):
    model = folder_with(tmp_path / "model", files)
    target = recipe_for(model) if command == "plan" else model
    assert main([command, str(target), *["--port", "0"] * (command == "serve")]) != 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert words in said and "the/base" in said and "the recipe needs" not in said


def test_a_plan_needs_only_the_config(tmp_path, capsys):
    files = {"config.json": (tiny("llama") / "config.json").read_bytes(), "pytorch_model.bin": b""}
    assert main(["plan", str(recipe_for(folder_with(tmp_path / "model", files)))]) == 0
    assert "The recipe fits" in capsys.readouterr().out


def test_mlxs_key_alone_is_refused_only_with_mlxs_tensors(tmp_path):
    def add_biases(tensors):
        tensors["model.embed_tokens.biases"] = tensors["model.norm.weight"].clone()

    assert load(edited(tiny("llama"), tmp_path / "floats", quantization=MLX)).spec.quantization is None
    with pytest.raises(ConfigError, match="quantized by MLX"):
        load(edited(tiny("llama"), tmp_path / "packed", add_biases, quantization=MLX))
