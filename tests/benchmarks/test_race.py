"""The race against llama.cpp, with a stand-in for llama.cpp, which CI does not install."""

import json
import sys

import numpy as np
import pytest

from benchmarks import plot_ratios, race, race_gguf
from benchmarks.race import Entry, Result, Round
from benchmarks.race_engines import Times
from tests.support.checkpoints import tiny


class SteadyPeer:
    """A run takes two seconds with flash attention and four without, and half of that is prefill."""

    def __init__(self, path):
        self.prompts = []

    def generate(self, prompts, new, flash_attention):
        self.prompts.append(prompts)
        return Times(0, 1, 2) if flash_attention else Times(0, 2, 4)

    def close(self):
        pass


def test_a_race_starts_a_server_and_never_hits_its_prefix_cache(monkeypatch, capsys, tmp_path):
    peer, saved = SteadyPeer(None), tmp_path / "rounds.json"
    monkeypatch.setattr(race, "LlamaCpp", lambda path: peer)
    monkeypatch.setattr(race_gguf, "cached_gguf", lambda model, gguf_type: None)
    monkeypatch.setattr(race.importlib.metadata, "version", lambda name: "1.0")
    words = f"--models {tiny('llama')} --modes int8 --rounds 2 --json {saved}"
    # The second prefill repeats the prompts of the first, as a second race against one server does.
    words += " --works decode prefill batch prefill -- --threads 1"
    monkeypatch.setattr(sys, "argv", ["race", *words.split()])
    race.main()

    assert peer.prompts[4:8] == peer.prompts[12:] and peer.prompts[4] != peer.prompts[6]
    results = json.loads(saved.read_text())["results"]
    assert all(result["ready_s"] > 0 and len(result["rounds"]) == 2 for result in results)
    (page := tmp_path / "page.md").write_text(capsys.readouterr().out.split("\n\n", 1)[1])
    rows = [(row["mode"], row["work"], row["llama.cpp, tokens/s"]) for row in plot_ratios.first_table(page)]
    rates = [("decode", "127"), ("prefill", "256"), ("batch", "512"), ("prefill", "256")]
    assert rows == [("int8 against q8_0", *each) for each in rates]


def test_the_ratio_is_the_median_of_the_rounds_ratios_and_is_what_the_plot_shows(tmp_path):
    rounds = [Round(30, 10, 5), Round(40, 8, 32), Round(90, 60, 1)]
    result = Result(Entry(race.SMOL, "int4", "q4_0"), None, "decode", rounds)
    assert " ".join(result.cells) == "SmolLM2-135M int4 against q4_0 decode 40 32 **1.50x** 1.25 3.00"
    (page := tmp_path / "page.md").write_text(race.tables([result]))
    [panel] = plot_ratios.draw(plot_ratios.first_table(page)).axes
    assert [bar.get_height() for bar in panel.patches] == [1.5]


def test_the_default_run_has_the_seven_published_entries():
    every_model = race.MODELS.values()
    assert race.entries(race.parse_arguments([])) == [
        *(Entry(model, "16-bit", "f16") for model in every_model),
        Entry(race.SMOL, "w8a8", "q8_0"),
        *(Entry(model, "int4", "q4_0") for model in every_model),
    ]


@pytest.mark.parametrize("change", [{"method": "ngram"}, {"quantization": "int8"}, {"model": "another"}])
def test_a_server_that_differs_from_the_tables_row_is_refused(change):
    entry, config = Entry("a", "16-bit", "f16"), {"model": "a", "quantization": None, "method": None}
    race.check_settings(entry, config)
    with pytest.raises(SystemExit, match=f"the server's {next(iter(change))} is"):
        race.check_settings(entry, config | change)


def test_the_halves_of_each_key_head_are_interleaved_for_llama_cpp():
    config = {"num_attention_heads": 4, "num_key_value_heads": 2}
    written = race_gguf.renamed("model.layers.3.self_attn.k_proj.weight", np.arange(8)[:, None], config)
    assert written["blk.3.attn_k"].ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen3"}, "qwen3"),
        ({"rope_scaling": {"factor": 8}}, "rotary"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rotary"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_model_that_would_be_converted_wrongly_is_refused(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    with pytest.raises(SystemExit, match=cause):
        race_gguf.read_config(tmp_path)


def test_what_an_old_llama_checkpoint_omits_or_adds_is_converted(tmp_path):
    stated = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}
    for change, sizes in ({}, (4, 16)), ({"num_key_value_heads": 2, "head_dim": 32}, (2, 32)):
        (tmp_path / "config.json").write_text(json.dumps(stated | change))
        config = race_gguf.read_config(tmp_path)
        assert (config["num_key_value_heads"], config["head_dim"]) == sizes
    assert race_gguf.renamed("model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(8), config) == {}


def test_a_running_server_with_other_formats_or_fewer_threads_is_refused(monkeypatch):
    monkeypatch.setattr(race.machine, "usable_cores", lambda: 4)
    info = {"config": {"online_quant_config": {}}, "threads": 2, "tp_size": 2, "pp_size": 1, "dp_size": 1}
    race.check_running_server(info)
    with pytest.raises(SystemExit, match=r"thread count is 2, but llama\.cpp's is 4"):
        race.check_running_server(info | {"tp_size": 1})
    with pytest.raises(SystemExit, match="online_quant_config"):
        race.check_running_server(info | {"config": {"online_quant_config": {"global_quant_config": "fp8"}}})
