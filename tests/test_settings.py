import pytest

from atomlike import LLM, envs
from atomlike.cli import main
from atomlike.config import make_config
from atomlike.errors import ConfigError
from tests.support.processes import run

DSPARK = {"method": "dspark", "draft_model": "d", "num_speculative_tokens": 4}


def test_atoms_prefix_is_read_and_ours_wins(monkeypatch):
    monkeypatch.setenv("ATOM_PD_EARLY_T0", "1")
    assert envs.PD_EARLY_T0.get() is True
    monkeypatch.setenv("ATOMLIKE_PD_EARLY_T0", "0")
    assert envs.PD_EARLY_T0.get() is False


@pytest.mark.parametrize(
    ("name", "value"),
    [("ATOM_MONO_ENABLE", "2"), ("ATOMLIKE_PD_LEASE_S", "0"), ("ATOMLIKE_KV_POLL_FRESH_WAIT_MS", "nan")],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{name}='{value}'"):
        envs.check()


def test_env_lists_the_switches_hides_secrets_and_suggests_a_name():
    result = run("env", env={"ATOMLIKE_PD_SECRET": "hunter2", "ATOMLIKE_MONO_ENABLED": "0"})
    assert all(name in result.stdout for name in envs.SWITCHES)
    assert "hunter2" not in result.stdout + result.stderr
    assert "did you mean ATOMLIKE_MONO_ENABLE?" in result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 1}, "did you mean 'max_num_seqs'"),
        ({"swap": 1}, "^unknown setting 'swap'$"),
        ({"kv_transfer_config": {"kv_role": "kv_producer", "kv_connector": "x"}}, "one of mooncake, shm"),
        ({"kv_transfer_config": {"kv_role": "kv_producer", "protocl": "tcp"}}, "did you mean 'protocol'"),
        ({"dtype": "int8"}, "dtype cannot be 'int8'; expected one of auto, bfloat16"),
        ({"block_size": 0}, "block_size"),
        ({"kv_transfer_config": '{"kv_role": "both"}'}, "kv_transfer_config.kv_role"),
        ({"kv_transfer_config": "{"}, "kv_transfer_config is not valid JSON"),
        ({"tensor_parallel_size": 6, "decode_context_parallel_size": 4}, r"\[1, 2, 3, 6\]"),
        ({"method": "draft"}, "needs --draft-model"),
        ({"method": "eagle3"}, "eagle3 needs --draft-model"),
        ({"method": "dspark"}, "dspark needs --draft-model"),
        ({"method": "ngram", "draft_model": "d"}, "--draft-model needs --method"),
        ({"method": "mtp", "dspark_config": {"ragged": True}}, "--dspark-config needs --method dspark"),
        (DSPARK | {"dspark_config": '{"raged": true}'}, "did you mean 'ragged'"),
        ({"spec_decode_acceptance_rate": 0.0}, "rate needs drafts"),
        (DSPARK | {"spec_decode_acceptance_rate": 1, "spec_decode_acceptance_length": 2}, "give one"),
        (DSPARK | {"spec_decode_acceptance_rate": 1.1}, "from 0 to 1"),
        (DSPARK | {"spec_decode_acceptance_length": 5.1}, "from 1 to 5"),
        (DSPARK | {"spec_decode_acceptance_length": 0.9}, "from 1 to 5"),
        (DSPARK | {"spec_decode_acceptance_length": float("nan")}, "from 1 to 5"),
        (
            DSPARK | {"spec_decode_acceptance_length": 2, "dspark_config": {"confidence_schedule": True}},
            "needs every draft verified",
        ),
    ],
    ids=str,
)
def test_settings_that_cannot_work_name_the_cause(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_config(model="m", **settings)


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({}, None),
        ({"spec_decode_acceptance_length": 5}, 5),
        ({"spec_decode_acceptance_rate": 0.5}, 3),
        ({"spec_decode_acceptance_rate": 0}, 1),
    ],
)
def test_either_flag_gives_the_forced_acceptance_length(settings, length):
    assert make_config(model="m", **DSPARK, **settings).forced_acceptance_length == length


def test_a_sampling_option_given_to_the_engine_is_sent_to_its_place():
    with pytest.raises(ConfigError, match=r"SamplingParams\(top_p=\.\.\.\)"):
        LLM("m", top_p=0.5)


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("serve m --max-num-seq 4", "--max-num-seq; did you mean '--max-num-seqs'?"),
        ("serve m --swap=4", "unrecognized arguments: --swap"),
        ("cells run f --out o --recrd", "did you mean '--record'?"),
    ],
)
def test_an_unknown_flag_gets_a_useful_hint_or_none(capsys, words, ending):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert capsys.readouterr().err.endswith(ending + "\n")
