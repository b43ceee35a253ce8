import pytest

from atomlike.deploy.options import flag_args
from atomlike.deploy.recipe import load_recipe
from atomlike.errors import ConfigError
from tests.deploy.recipes import AGENTIC, ALL, MONO, PAIR, R1, SINGLE, edited

T0 = "ATOMLIKE_PD_EARLY_T0: 1"
SEQS = "max-num-seqs: 64"


@pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)
def test_a_shipped_recipe_says_where_it_has_run(path):
    recipe = load_recipe(path)
    assert "run_on_hardware:" in path.read_text()
    assert recipe.hardware.device == path.parent.name
    assert ("DSpark" in recipe.description) == ("Kimi-K3" in recipe.model.name)


def test_anchors_and_merges_reach_both_roles():
    recipe = load_recipe(MONO)
    prefill, decode = recipe.engine_config("prefill"), recipe.engine_config("decode")
    assert (prefill.tensor_parallel_size, decode.tensor_parallel_size, decode.block_size) == (8, 8, 128)
    assert decode.kv_transfer_config.kv_role == "kv_consumer"
    assert recipe.roles["decode"].switches == recipe.roles["prefill"].switches | {
        "ATOMLIKE_MONO_ENABLE": "require"
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "windows.yaml"
    path.write_bytes(AGENTIC.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_recipe(path) == load_recipe(AGENTIC)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((T0, f"ATOMLIKE_PD_EARLY_T0: {value}") for value in ('"1"', "true", "'True'", "on", "yes")),
        (T0, "ATOM_PD_EARLY_T0: 1"),
        (T0, "PD_EARLY_T0: 1"),
        ("WAIT_MS: 5", "WAIT_MS: 5.0"),
        (SEQS, "max_num_seqs: '64'"),
        (SEQS, "--max-num-seqs: 64"),
        (SEQS, "<<: [{max-num-seqs: 64, threads: 7}, {max-num-seqs: 1}]"),
        ("{kv_connector: shm}", """'{"kv_connector": "shm"}'"""),
        ("1.0e-5", "1e-5"),
        ("hardware:\n  device: cpu", "x-shared: &here {device: cpu}\nhardware: *here"),
    ],
)
def test_another_spelling_means_the_same(tmp_path, old, new):
    assert load_recipe(edited(PAIR, tmp_path, (old, new))) == load_recipe(PAIR)


def test_text_stays_as_it_was_written(tmp_path):
    extra = "\n    env: {A: no, B: 010, C: 1.10}\nslurm: {time_limit: 4:00:00}"
    recipe = load_recipe(edited(SINGLE, tmp_path, ("MONO_ENABLE: 1", "MONO_ENABLE: off" + extra)))
    assert recipe.roles["unified"].env == {"A": "no", "B": "010", "C": "1.10"}
    assert recipe.roles["unified"].switches == {"ATOMLIKE_MONO_ENABLE": "0"}
    assert recipe.slurm.time_limit == "4:00:00"


def test_a_description_may_be_empty(tmp_path):
    path = edited(PAIR, tmp_path, ("description: |", "description:\nx-notes: |"))
    assert load_recipe(path).description == ""


def test_flags_become_the_arguments_that_serve_takes():
    flags = {"enable_prefix_caching": False, "load_dummy": False, "enforce_eager": True, "threads": None}
    words = flag_args(flags | {"served_model_name": "--x"})
    assert list(words) == ["--no-enable-prefix-caching", "--enforce-eager", "--served-model-name=--x"]


@pytest.mark.parametrize(
    ("recipe", "old", "new", "message"),
    [
        (PAIR, "replicas", "replcas", r":13: roles.prefill.replcas: .*did you mean 'replicas'"),
        (PAIR, SEQS, "max-num-seq: 64", r":16: roles.prefill.flags.max-num-seq: .*mean 'max-num-seqs'"),
        (PAIR, "EARLY_T0", "EARLY_TO", "did you mean 'ATOMLIKE_PD_EARLY_T0'"),
        (PAIR, "  decode:", "  decoder:", "roles.decoder: .*did you mean 'decode'"),
        (PAIR, "kv_connector: shm", "kv_conector: shm", "did you mean 'kv_connector'"),
        (PAIR, "kv_connector: shm", "kv_connector: moncake", "did you mean 'mooncake'"),
        (PAIR, "kv_connector: shm", "kv_connector: x", "'x'; expected one of mooncake, shm, moriio, offload"),
        (PAIR, SEQS, "swap: 0", "unknown flag 'swap'$"),
        (R1, "device: mi355x", "device: MI355", "hardware.device: .*did you mean 'mi355x'"),
        (PAIR, SEQS, f"{SEQS}\n      {SEQS}", ":17: .*max-num-seqs: duplicate key; it is also on line 16"),
        (PAIR, SEQS, f"{SEQS}\n      max_num_seqs: 2", "duplicate key"),
        (PAIR, T0, f"{T0}\n      ATOM_PD_EARLY_T0: 0", "duplicate key"),
        (PAIR, "hidden_size: 576", "hidden_size: 576\n    hidden_size: 1", "hidden_size: duplicate key"),
        (PAIR, T0, "ATOMLIKE_PD_EARLY_T0: 2", "ATOMLIKE_PD_EARLY_T0: '2' is not valid: expected 0 or 1"),
        (PAIR, T0, "ATOMLIKE_PD_EARLY_T0:", "ATOMLIKE_PD_EARLY_T0: expected a single value"),
        (PAIR, SEQS, "max-num-seqs: 0", "max-num-seqs: expected `int` >= 1"),
        (PAIR, SEQS, "port: 1", "top-level `port`"),
        (PAIR, SEQS, "tool-call-parser: hermez", "roles.prefill.flags: .*hermez"),
        (PAIR, SEQS, "tp: 4", "does not divide the model's 9 attention heads"),
        (PAIR, "{kv_connector: shm}", "{kv_role: kv_consumer}", "contradicts the role 'prefill'"),
        (PAIR, "flags: *flags", "flags: {kv-transfer-config: {kv_connector: mooncake}}", "'shm' for prefill"),
        (PAIR, "  decode:", "  unified:", "either `unified`, or both"),
        (PAIR, "version: 1", "version: 2\nnew_key: 1", "reads version 1 only"),
        (PAIR, "version: 1\n", "", "'version' is missing"),
        (PAIR, "*flags", "*flag", ":25: not valid YAML: .*undefined alias 'flag'"),
        (PAIR, "threads: 1", "threads: *flags", "alias refers to itself"),
        (PAIR, "threads: 1", "threads: !!python/name:os.getpid ''", "tags"),
        (PAIR, "LlamaForCausalLM", "Unheard", "model.config: architecture Unheard is not supported"),
        (R1, "devices_per_node: 8", "devices_per_node: 4", "8 ranks, but 1 node.* 4 devices"),
        (R1, "operator: Exists", "operator: Exists, value: x", "tolerations.0: .*Exists takes no value"),
        (PAIR, "roles:", "restarts: {limit: -1}\nroles:", "restarts.limit: expected `int` >= 0"),
        (R1, "nodes: 1", "nodes: 3", "do not divide"),
        (AGENTIC, "decode-context-parallel-size: 8", "dcp: 3", "-dcp 3 must divide -tp 8"),
        (AGENTIC, "kv_connector: mooncake", "kv_connector: shm", "every server on one node"),
        (AGENTIC, "ATOMLIKE_PD_SECRET", "HF_TOKEN", "needs ATOMLIKE_PD_SECRET"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_key(tmp_path, recipe, old, new, message):
    path = edited(recipe, tmp_path, (old, new))
    with pytest.raises(ConfigError, match=message) as raised:
        load_recipe(path)
    assert str(raised.value).startswith(f"{path}:")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (T0, "ATOMLIKE_PD_SECRET: hunter-2"),
        (T0, f"{T0}\n    env: {{HF_TOKEN: hunter-2}}"),
        (T0, f"{T0}\n    env: {{ATOM_PD_SECRET: hunter-2}}"),
        (SEQS, "api-key: hunter-2"),
        ("roles:", "secrets: {ATOMLIKE_API_KEY: hunter-2}\nroles:"),
        ("roles:", "secrets: {ATOMLIKE_API_KEY: {variable: hunter-2}}\nroles:"),
        ("roles:", "secrets: {ATOMLIKE_API_KEY: {value: hunter-2}}\nroles:"),
    ],
)
def test_a_written_out_secret_is_refused_and_not_repeated(tmp_path, old, new):
    with pytest.raises(ConfigError) as raised:
        load_recipe(edited(PAIR, tmp_path, (old, new)))
    assert "hunter" not in str(raised.value)
