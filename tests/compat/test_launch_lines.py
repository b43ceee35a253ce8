"""Launch lines, keywords and recipes as the users of vLLM, SGLang and ATOM write them."""

import re
import shlex

import pytest
import torch

from atomlike import ConfigError, cli
from atomlike.cli.api_key import keys_from_args
from atomlike.cli.serve import read_settings
from atomlike.compat import absent
from atomlike.compat.online_quant import read_online_quant
from atomlike.compat.rules import Absent, Ignored, JsonObject, Keep, Same, Sets
from atomlike.compat.table import RULES, TABLE
from atomlike.config import EngineConfig, make_config
from atomlike.deploy import layout
from atomlike.deploy.recipe import load_recipe
from atomlike.server.settings import ServerConfig
from tests.compat import page
from tests.deploy.recipes import PAIR, SINGLE, edited

OURS = {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__}
ONLINE = '{"global_quant_config": "ptpc_fp8"}'
MOONCAKE = """--kv-transfer-config '{"kv_role": "kv_producer", "kv_connector": "mooncake"%s}'"""
MTP = "m --method mtp --num-speculative-tokens 3"
DSPARK = "m --method dspark --draft-model d --num-speculative-tokens 7"
SYNTHETIC = "-sc.rejection_sample_method synthetic"


def parse(line):
    return cli._parse([cli._kebab(word) for word in ("serve", *shlex.split(line))])


def read(line):
    return read_settings(parse(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--model-path m --tp 4 --mem-fraction-static 0.8 --context-length 4096 --page-size 64 "
            "--disable-radix-cache --max-running-requests 9 --chunked-prefill-size 2048 --random-seed 0 "
            "--ep-size 4 --max-total-tokens 6400 --disable-cuda-graph --tokenizer-path 007 --log-level INFO",
            "m -tp 4 --gpu-memory-utilization 0.8 --max-model-len 4096 --block-size 64 "
            "--no-enable-prefix-caching --max-num-seqs 9 --max-num-batched-tokens 2048 --seed 0 "
            "--enable-expert-parallel --num-kv-blocks 100 --enforce-eager --tokenizer 007",
        ),
        (
            "m --dtype half --kv-cache-dtype=fp8_e4m3 --load-format dummy -q fp8 -ep --max_model_len 32K "
            "--max-num-batched-tokens 2.5k --generation-config vllm --no-trust-remote-code --no-enable-lora",
            "m --dtype float16 --kv-cache-dtype fp8 --load-dummy --quantization fp8 --enable-expert-parallel "
            "--max-model-len 32768 --max-num-batched-tokens 2500",
        ),
        ("--model m --port 8 --server-port 7 --load_dummy empty", "m --port 7 --load-dummy"),
        ("--load-dummy m --max-model-len -1 --cpu-offload-gb 0 --nnodes 1 -pcp 1", "m --load-dummy"),
        ("""m --max-logprobs 20 --allowed-methods '["*"]' --quantization None""", "m"),
        ("m --dtype half --dtype auto --no-enforce-eager --enforce-eager", "m --enforce-eager"),
        (
            """m --speculative-config '{"model": "d", "num_speculative_tokens": 2}'""",
            "m --method draft --draft-model d --num-speculative-tokens 2",
        ),
        (
            "m -sc.method ngram --speculative-config.num_speculative_tokens=3",
            "m --method ngram --num-speculative-tokens 3",
        ),
        (
            "m --speculative-algorithm NGRAM --speculative-num-draft-tokens 4",
            "m --method ngram --num-speculative-tokens 3",
        ),
        ("m -sc.method deepseek_mtp -sc.num_speculative_tokens 3", MTP),
        ("""m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}'""", MTP),
        ("m --speculative-algorithm NEXTN --speculative-num-draft-tokens 4", MTP),
        (
            "m --speculative-num-draft-tokens 9 --speculative-algorithm EAGLE --speculative-num-steps 3 "
            "--speculative-eagle-topk 1 --speculative-accept-threshold-acc 1.0",
            MTP,
        ),
        ("m --speculative-draft-model-path d --speculative-algo EAGLE3", "m --method eagle3 --draft-model d"),
        ("m --index-cache-dtype fp8 --kv_cache_dtype fp8_e4m3", "m --kv-cache-dtype fp8"),
        ("m --index_cache_dtype bf16", "m"),
        ("m -sc.model a/EAGLE3-8B", "m --method eagle3 --draft-model a/EAGLE3-8B"),
        ("m -sc.model eagle3/small", "m --method draft --draft-model eagle3/small"),
        ("m --speculative-algo DSPARK --speculative-draft-model d --speculative-dspark-block-size 7", DSPARK),
        (
            "m --speculative-algo DSPARK --speculative-draft-model d --speculative-num-steps 1 "
            "--speculative-num-draft-tokens 8",
            DSPARK,
        ),
        (
            DSPARK + " -sc.enable_adaptive_verification true --dspark-config.ragged true",
            DSPARK + """ --dspark-config '{"confidence_schedule": true, "ragged": true}'""",
        ),
        (
            """m -sc '{"method": "dspark", "model": "d", "num_speculative_tokens": 7, """
            """"synthetic_acceptance_length": 3.78, "rejection_sample_method": "synthetic", """
            """"enable_adaptive_verification": false}'""",
            DSPARK + " --spec-decode-acceptance-length 3.78",
        ),
        (
            f"m -sc.method mtp {SYNTHETIC} -sc.synthetic_acceptance_rates [1,0.5,0.25]",
            MTP + " --spec-decode-acceptance-length 2.75",
        ),
        (
            """m --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d true --rope-theta 5""",
            """m --hf-overrides '{"a": {"b": 1, "c_d": true}, "rope_theta": 5}'""",
        ),
        ("m " + MOONCAKE.replace("mooncake", "MooncakeConnector") % "", "m " + MOONCAKE % ""),
        (
            "m --disaggregation-mode prefill --disaggregation-ib-device a,b "
            "--disaggregation-bootstrap-port 9",
            "m " + MOONCAKE % ', "ib_device": "a,b", "handshake_port": 9',
        ),
        (f"m --online_quant_config '{ONLINE}'", f"m --online-quant-config '{ONLINE}'"),
        (
            f"""m --additional-config '{{"online_quant_config": {ONLINE}}}'""",
            f"m --online-quant-config '{ONLINE}'",
        ),
        (
            "m --model-loader-extra-config.online_quant_config.global_quant_config ptpc_fp8",
            f"m --online-quant-config '{ONLINE}'",
        ),
        ("--served-model-name a b m", "m --served-model-name a --served-model-alias b"),
        ("--served-model-name a m --port 1", "m --served-model-name a --port 1"),
        ("--served-model-name a m --model m", "m --served-model-name a --served-model-alias m"),
    ],
)
def test_their_line_means_the_same_as_ours(theirs, ours, caplog):
    assert read(theirs) == read(ours)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("m --server-port 7 --port 8", "m --port 8"),
        (
            "m --max-model-len 4_096 --max-num-batched-tokens ' 512'",
            "m --max-model-len 4096 --max-num-batched-tokens 512",
        ),
        ("m --kv-transfer-config null", "m"),
    ],
)
def test_a_line_that_the_release_took_keeps_its_meaning(line, meaning):
    assert read(line) == read(meaning)


@pytest.mark.parametrize(
    "flag",
    [
        "--async-scheduling",
        "--no-async-scheduling",
        "--swap-space 4",
        "--cuda-graph-bs 1 2 4",
        "--enable-tbo",
        "--quantization awq_marlin",
        "--enable-tbo all",
        "--all2all-backend",
        "--enable-dp-attention",
        "--page-size 1",
        "--speculative-eagle-topk 4",
        "--enable-linear-replayssm-spec",
        "--compilation-config.cudagraph_mode FULL",
        """--model-loader-extra-config '{"num_threads": 8}'""",
        "-O3",
    ],
)
def test_a_tuning_flag_changes_nothing_and_gets_one_line_on_either_side_of_the_model(flag, caplog):
    assert read(f"{flag} m") == read(f"m {flag}") == read("m")
    first, second = caplog.messages
    assert first == second and "has no effect" in first
    assert first.startswith(flag.split()[0].replace("-O3", "--optimization-level"))


@pytest.mark.parametrize(
    ("flags", "named", "lacking"),
    [
        ("--method medusa", "--method medusa", absent.DRAFTERS),
        ("--speculative-algo EAGLE --speculative-draft-model d", "--speculative-algo EAGLE", absent.DRAFTERS),
        ("--draft-model d --method eagle", "--method eagle", absent.DRAFTERS),
        ("-sc.method eagle -sc.model d", "--sc.method eagle", absent.DRAFTERS),
        (
            "--speculative-eagle-topk 4 --speculative-algo EAGLE",
            "--speculative-eagle-topk",
            absent.DRAFT_TREES,
        ),
        ("--speculative-accept-threshold-acc 0.5", "threshold-acc 0.5", absent.LOSSY_ACCEPTANCE),
        ("--quantization bitsandbytes", "--quantization bitsandbytes", absent.FORMATS),
        ("--index-cache-dtype fp8", "--index-cache-dtype", absent.INDEX_CACHE_TYPE),
        ("--kv-cache-dtype fp8 --index-cache-dtype fp4", "--index-cache-dtype", absent.INDEX_CACHE_TYPE),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2", absent.FORMATS),
        (
            """--kv-transfer-config '{"kv_connector": "NixlConnector"}'""",
            "--kv-transfer-config.kv_connector NixlConnector",
            absent.TRANSPORTS,
        ),
        ("--tp 8 --dp 8 --enable-dp-attention", "--enable-dp-attention", absent.DP_ATTENTION),
        ("--enable-priority-scheduling", "--enable-priority-scheduling", absent.HIGH_FIRST),
        ("--ssl-keyfile k --ssl-certfile c", "--ssl-keyfile, --ssl-certfile", absent.TLS),
        ("--admin-api-key hunter2", "--admin-api-key", absent.ACCESS),
        ("--allowed-methods []", "--allowed-methods []", absent.ACCESS),
        ("--disable-fastapi-docs", "--disable-fastapi-docs", absent.ACCESS),
        ("--max-queued-requests 0", "--max-queued-requests", absent.LIMITS),
        ("--max-logprobs 0", "--max-logprobs 0", absent.LIMITS),
        ("--uds /tmp/s", "--uds", absent.LISTENERS),
        ("--middleware my.Auth", "--middleware", absent.PLUGINS),
    ],
)
def test_what_is_absent_is_refused_by_name_beside_every_other_refusal(flags, named, lacking, capsys):
    assert cli.main(["serve", "m", *shlex.split(flags), "--enable-lora"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"{named}: atomlike lacks {lacking.feature}." in line and "--enable-lora: " in line
    assert "hunter2" not in line and f"| {lacking.feature} |" in page.PAGE.read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --tp-size 2 -tp 4", "--tensor-parallel-size and --tp-size give tensor_parallel_size different"),
        ("m --model-path other", "two models are named"),
        ("m --context-length lots", "--context-length: expected a whole number"),
        ("m --tp-size many", "tensor_parallel_size"),
        ("m --speculative-config {", "speculative_config is not valid JSON"),
        ("""m --quantization-config '{"linear": {"hadamard_size": 32}}'""", "config: .*hadamard_size"),
        ("""m --quantization-config '{"moe": "mxfp8"}'""", "lacks the format 'mxfp8'"),
        (f"m -q fp8_per_block --online-quant-config '{ONLINE}'", "global_quant_config different values"),
        (f"{MTP} {SYNTHETIC}", "synthetic needs either"),
        (f"{MTP} -sc.synthetic_acceptance_length 2", 'needs "rejection_sample_method": "synthetic"'),
        (f"{MTP} {SYNTHETIC} -sc.synthetic_acceptance_rates [0,1,1]", "none above the one before"),
        (f"{MTP} {SYNTHETIC} -sc.synthetic_acceptance_rates [1,1]", "num_speculative_tokens different"),
        ("m --no-such.key 1", "unknown setting 'no_such'"),
        ("m --allowed-origins example.com", "'example.com' is not an origin"),
        ("m --config /no/such.yaml", "cannot read --config /no/such.yaml"),
    ],
)
def test_a_line_that_cannot_work_names_the_cause(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --swap-space", "--swap-space: expected one argument"),
        ("m --no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("m --dtype int3", "invalid choice: 'int3'"),
        ("--api-key k m --served-model-name a b", "put MODEL first"),
    ],
)
def test_a_line_that_cannot_be_parsed_gets_the_usage(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["m --api-key a b", "--api-key a b m", "--api-key a --api-key b m --model m"]
)
def test_the_models_name_never_becomes_a_key(line):
    args = parse(line)
    assert (args.name, args.api_key) == ("m", ["a", "b"])


@pytest.mark.parametrize(
    ("flags", "formats"),
    [
        ("--quantization fp8_per_block", ["per_block_fp8"] * 3),
        (
            """-q fp8_per_block --quantization-config '{"ignore": ["re:.*o_proj"]}'""",
            ["per_block_fp8", None, "per_block_fp8"],
        ),
        (
            """-q fp8_per_block --online-quant-config '{"exclude_layer": ["*.o_proj"]}'""",
            ["per_block_fp8", None, "per_block_fp8"],
        ),
        (
            """--online-quant-config '{"layer_quant_config": {"*": "int8"}, "exclude_layer": "*.experts"}' """
            """--quantization-config '{"ignore": ["re:.*o_proj"]}'""",
            ["int8", None, None],
        ),
        (
            """--quantization-config '{"linear": "fp8_per_channel", "ignore": ["re:.*o_proj"]}'""",
            ["fp8", None, None],
        ),
        (
            """-q int8 --quantization-config '{"linear": {"weight": null}, "moe": "mxfp4"}'""",
            [None, None, "mxfp4"],
        ),
        (
            """--quantization-config '{"targets": {"re:self_attn": "mxfp4", "*.o_proj": "int4"}}'""",
            [None, "int4", None],
        ),
    ],
)
def test_vllms_formats_by_layer_reach_the_same_modules(flags, formats):
    config, _ = read(f"m {flags}")
    online = read_online_quant(config.online_quant_config)
    modules = [f"model.layers.0.{name}" for name in ("self_attn.q_proj", "self_attn.o_proj", "mlp.experts")]
    assert [
        None if online.excludes(name) else online.format_of(name) or config.quantization for name in modules
    ] == formats
    assert online.excludes("lm_head")


def test_a_recipe_passes_formats_by_layer_on_in_their_order(tmp_path):
    layers = "{'*b*': int8, '*a*': mxfp4}"
    flag = (
        f"online-quant-config: {{global_quant_config: '', layer_quant_config: {layers}, exclude_layer: [x]}}"
    )
    recipe = load_recipe(edited(SINGLE, tmp_path, ("max-num-seqs: 64", flag)))
    config, _ = read(shlex.join(layout.on_one_machine(recipe, "127.0.0.1")[0].args[1:]))
    assert read_online_quant(config.online_quant_config).patterns == ("*b*", "*a*", "x")


def test_a_config_file_gives_flags_and_the_line_wins(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: m\nport: 1\ntp_size: 2\nenable-prefix-caching: false\ntrust-remote-code: false\n"
        "served-model-name: [a, b]\nspeculative-config: {method: ngram}\ndtype: half\n"
    )
    ours = "m --port 2 -tp 2 --no-enable-prefix-caching --served-model-name a b --method ngram"
    assert read(f"--port 2 --config {tmp_path}/a.yaml --dtype auto") == read(ours)


@pytest.mark.parametrize(
    ("in_file", "line"),
    [
        ("api-key: [old, older]", "m --api-key new"),
        ("allowed-origins: ['*']", "m --allowed-origins http://a.test"),
        ("tp-size: 2", "m -tp 4"),
        ("max-model-len: 100", "m --context-length 32K"),
        ("server-port: 1", "m --port 2"),
        ("model: other", "m"),
        ("model-path: other", "--model m"),
    ],
)
def test_a_flag_on_the_line_replaces_the_files_under_any_of_its_names(tmp_path, in_file, line):
    (tmp_path / "a.yaml").write_text(in_file)
    both = f"{line} --config {tmp_path}/a.yaml"
    assert (read(both), parse(both).api_key) == (read(line), parse(line).api_key)


def test_the_model_is_never_taken_from_a_list_in_a_config_file(tmp_path):
    (tmp_path / "a.yaml").write_text("api-key: [a, b]")
    args = parse(f"--served-model-name x m --config {tmp_path}/a.yaml")
    assert (args.name, args.api_key) == ("m", ["a", "b"])
    with pytest.raises(ConfigError, match="name a model"):
        read(f"--config {tmp_path}/a.yaml")


@pytest.mark.parametrize(("flags", "is_open"), [("", True), ("--api-key k", False)])
def test_a_server_warns_if_only_vllms_variable_has_a_key(flags, is_open, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    monkeypatch.delenv("ATOMLIKE_API_KEY", raising=False)
    keys_from_args(parse(f"m {flags}"))
    assert ("VLLM_API_KEY is not read" in caplog.text) == is_open and "hunter2" not in caplog.text


def test_keywords_go_through_the_same_table(caplog):
    theirs = make_config(
        model="m",
        dtype=torch.half,
        load_format="dummy",
        speculative_config={"method": "ngram", "num_speculative_tokens": 2},
        tokenizer_mode="auto",
        gpu_memory_utilization=None,
        enable_lora=False,
        disable_radix_cache=0,
        swap_space=4,
        enable_sleep_mode=True,
        served_model_name="a",
    )
    ours = {"dtype": "float16", "load_dummy": True, "method": "ngram", "num_speculative_tokens": 2}
    assert theirs == make_config(model="m", **ours)
    assert [line.split()[0] for line in caplog.messages] == [
        "swap_space",
        "enable_sleep_mode",
        "served_model_name",
    ]
    with pytest.raises(ConfigError, match=r"^enable_lora: atomlike lacks LoRA"):
        make_config(model="m", enable_lora=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("max-num-seqs: 64", "max-running-requests: 64"),
        ("max-num-seqs: 64", "<<: {max-num-seqs: 64, swap-space: 4, async-scheduling: on, enable-lora: no}"),
        ("{kv_connector: shm}", "{kv_connector: shm, proxy_ip: 127.0.0.1}"),
    ],
)
def test_a_recipe_goes_through_the_same_table(tmp_path, old, new):
    assert load_recipe(edited(PAIR, tmp_path, (old, new))) == load_recipe(PAIR)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("method: medusa", "medusa: atomlike lacks"), ("model-path: other", "this is set by `model.name`")],
)
def test_a_recipe_is_refused_with_its_line(tmp_path, flag, message):
    with pytest.raises(ConfigError, match=rf"edited.yaml:\d+: roles.*{message}"):
        load_recipe(edited(PAIR, tmp_path, ("max-num-seqs: 64", flag)))


def test_a_recipes_lists_reach_its_processes_and_its_replicas_get_their_own_seeds(tmp_path):
    flags = "<<: {served-model-name: [a, b], allowed-origins: ['http://a.test', 'http://b.test'], seed: 5}"
    changes = ("max-num-seqs: 64", flags), ("replicas: 1", "replicas: 2")
    *servers, router = layout.on_one_machine(load_recipe(edited(SINGLE, tmp_path, *changes)), "127.0.0.1")
    settings = [read(shlex.join(server.args[1:])) for server in servers]
    assert [(config.seed, server.model_names("m")) for config, server in settings] == [
        (5, ["a", "b"]),
        (6, ["a", "b"]),
    ]
    origins = ["http://a.test", "http://b.test"]
    assert cli._parse(list(router.args)).allowed_origins == settings[0][1].allowed_origins == origins


def test_the_table_names_each_setting_once_hides_none_of_ours_and_leads_only_to_ours():
    assert sum(len(rule.marks) for rule in TABLE) == len(RULES)
    for name, rule in RULES.items():
        assert name not in OURS - {"method"} or not isinstance(rule.effect, Ignored | Absent | Same), name
        assert "." not in name or isinstance(RULES[name.rpartition(".")[0]].effect, JsonObject), name
        for effect in (rule.effect, *rule.values.values()):
            targets = [effect.name] if isinstance(effect, Same) else []
            targets += effect.settings if isinstance(effect, Sets) else [name] * (effect == Keep())
            known = {*OURS, "speculative_config", "speculative_model"}
            assert {target.partition(".")[0] for target in targets} <= known, name
    assert not [
        name
        for name in RULES
        if re.search("ssl|key$|allow_cred", name) and isinstance(RULES[name].effect, Ignored)
    ]


def test_the_page_is_written_from_the_table():
    assert page.PAGE.read_text() == page.render(), "run: python -m tests.compat.page"


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert re.fullmatch(r"atomlike \d+\.\d+\.\d+\n", capsys.readouterr().out)
