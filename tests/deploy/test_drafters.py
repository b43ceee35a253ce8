"""Recipes with drafters: how they are read, planned, rendered and shrunk."""

import json
import re

import pytest
from msgspec.structs import replace

from atomlike import hub
from atomlike.bench.cell import load_cells
from atomlike.cli import main
from atomlike.config import make_config
from atomlike.deploy import launch, layout
from atomlike.deploy.fit import RoleFit
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.rehearsal import rehearsal
from atomlike.deploy.shrink import shrink, shrink_drafter
from atomlike.errors import ConfigError
from atomlike.models.drafter_spec import read_drafter
from atomlike.models.loader.footprint import footprint
from tests.deploy.recipes import AGENTIC, MONO, R1, SINGLE, TRIO, edited
from tests.support.checkpoints import tiny
from tests.support.drafters.formats import KINDS, tiny_drafter
from tests.support.processes import ROOT

DRAFTER = "Inferact/Kimi-K3-DSpark"
DRAFTS = "num-speculative-tokens: 4"


def with_flag(folder, flag):
    return edited(AGENTIC, folder, (DRAFTS, f"{DRAFTS}\n        {flag}"))


@pytest.mark.parametrize(
    ("path", "method", "drafts"),
    [(AGENTIC, "dspark", 4), (MONO, "dspark", 7), (R1, "mtp", 3), (TRIO, "mtp", 3)],
)
def test_every_role_of_a_shipped_recipe_drafts_alike_and_forces_nothing(path, method, drafts):
    recipe = load_recipe(path)
    for name, role in recipe.roles.items():
        config = recipe.engine_config(name)
        assert (config.method, config.num_speculative_tokens) == (method, drafts)
        assert (role.switches.get("ATOMLIKE_ENABLE_REPLAYSSM") == "1") == (method == "dspark")
    assert recipe.forced_acceptance_length is None


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ("target_hidden_size: 7168", "target_hidden_size: 4096", "target_hidden_size"),
        ("71, 89]", "71, 93]", "target_layer_ids"),
        ("mask_token_id: 163837", "mask_token_id: 163840", "mask_token_id"),
    ],
)
def test_a_drafter_that_does_not_fit_its_target_fails_the_plan(tmp_path, capsys, old, new, field):
    assert main(["plan", str(edited(AGENTIC, tmp_path, (old, new)))]) == 1
    assert re.search(
        rf"edited.yaml:\d+: roles.prefill.flags: --draft-model: .*{field}", capsys.readouterr().err
    )


def test_a_drafter_that_the_recipe_does_not_describe_is_read_from_its_checkpoint(tmp_path, capsys):
    flags = f"<<: {{method: eagle3, draft-model: {tmp_path}/drafter}}"
    path = edited(SINGLE, tmp_path, ("max-num-seqs: 64", flags))
    assert main(["plan", str(path)]) == 1
    assert "the recipe needs `model.draft_configs`" in capsys.readouterr().err
    (tmp_path / "drafter").symlink_to(tiny_drafter("eagle3", tiny("llama"), taps=None))
    assert main(["plan", str(path)]) == 1
    assert re.search("unified cannot start: --draft-model: .*hidden_size", capsys.readouterr().err)
    with pytest.raises(ConfigError, match="hidden_size"):
        rehearsal(load_recipe(path), tmp_path)


def test_the_plan_counts_the_drafter_and_shows_what_replayssm_saves():
    recipe = load_recipe(MONO)
    fit = RoleFit(recipe, "decode")
    rank, without = fit.ranks[0], fit.with_replayssm(False)
    assert fit.cache_bytes(rank, 128) - fit.cache_bytes(rank, 128, with_drafter=False) == 128 * 5 * 576
    # Its MLPs and its projection of the taps are split among 8 ranks, and are not all of it.
    assert 1 < rank.footprint.drafter_bytes / (2 * (5 * 3 * 14336 + 5 * 7168) * 7168 / 8) < 4

    assert (fit.config.num_speculative_tokens, fit.sizes.max_num_seqs) == (7, without.sizes.max_num_seqs)
    pool, larger = (each.pool_bytes(rank, recurrent=True) for each in (fit, without))
    assert larger >= 4 * pool
    # A sequence has two states, and records of a key, a decay and an update for 12 heads in 69 layers.
    assert pool / fit.sizes.max_num_seqs >= 2 * 414 * 2**20 / 8 + 48 * 69 * 3 * 12 * 128 * 2
    for each in fit, without:  # Neither may plan more memory than there is.
        cache = sum(each.pool_bytes(rank, recurrent=recurrent) for recurrent in (False, True))
        assert cache + rank.footprint.weight_bytes + each.working_bytes <= 0.93 * each.memory


def test_the_plan_points_out_forced_acceptance_and_a_prefill_without_the_drafter(tmp_path, capsys):
    drafter = str(tiny_drafter("eagle3", tiny("llama")))
    flags = {"method": "eagle3", "draft-model": drafter, "spec-decode-acceptance-length": 3.78}
    recipe = {"version": 1, "model": {"name": str(tiny("llama"))}, "hardware": {"device": "cpu"}}
    (tmp_path / "a.yaml").write_text(
        json.dumps(recipe | {"roles": {"prefill": {}, "decode": {"flags": flags}}})
    )
    assert main(["plan", str(tmp_path / "a.yaml")]) == 0
    printed = capsys.readouterr().out
    assert printed.count("forced to 3.78") == 1 and "Decode's drafter is not prefill's" in printed


def test_a_cells_variant_can_take_the_drafter_away(tmp_path):
    change = "standard: {roles:", "standard: {flags: {method: null, draft-model: null}, roles:"
    text = edited(ROOT / "ci/mi355x.yaml", tmp_path, change).read_text()
    (tmp_path / "cells.yaml").write_text(text.replace("../recipes", str(ROOT / "recipes")))
    recipes = load_cells([tmp_path / "cells.yaml"])[1].recipes.values()
    assert [recipe.engine_config("decode").method for recipe in recipes] == [None, "dspark"]


@pytest.mark.parametrize("target", ["slurm", "k8s", "shell"])
def test_both_servers_are_rendered_with_the_drafter_and_its_revision(tmp_path, capsys, target):
    assert main(["render", str(with_flag(tmp_path, "draft-revision: abc123")), "--to", target]) == 0
    rendered = capsys.readouterr().out
    assert rendered.count(DRAFTER) == len(re.findall(r"--draft-revision\W+abc123", rendered)) == 2


@pytest.mark.parametrize("value", ["{confidence-schedule: yes}", """'{"confidence_schedule": true}'"""])
def test_dspark_config_reaches_the_command_line_as_json(tmp_path, value):
    [server, _] = layout.servers(load_recipe(with_flag(tmp_path, f"dspark-config: {value}")), "127.0.0.1")
    assert json.loads(server.args[server.args.index("--dspark-config") + 1]) == {"confidence_schedule": True}


def test_up_gives_both_roles_one_commit_of_a_drafter_whose_branch_moves(monkeypatch):
    commits = (str(number) * 40 for number in range(9))
    monkeypatch.setattr(hub, "resolve", lambda name, revision, *_: revision or next(commits))
    recipe = launch._at_one_commit(load_recipe(AGENTIC))
    assert {recipe.engine_config(name).draft_revision for name in recipe.roles} == {"1" * 40}


def test_a_rehearsal_has_one_tiny_drafter_and_keeps_forced_acceptance(tmp_path):
    small = rehearsal(load_recipe(with_flag(tmp_path, "spec-decode-acceptance-length: 3")), tmp_path)
    prefill, decode = map(small.engine_config, small.roles)
    assert prefill.draft_model == decode.draft_model != DRAFTER and decode.forced_acceptance_length == 3
    spec = read_drafter(decode, small.model_config("decode"), small.draft_config("decode"))
    assert spec.taps == (0, 1, 2, 3)


def test_a_rehearsal_needs_no_config_for_an_mtp_layer_in_a_checkpoint_of_its_own(tmp_path):
    path = edited(R1, tmp_path, ("method: mtp", "method: mtp\n      draft-model: our/mtp"))
    small = rehearsal(load_recipe(path), tmp_path)
    assert RoleFit(small, "unified").ranks[0].footprint.drafter_bytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_in_any_format_shrinks_to_fit_a_tiny_target(kind):
    target = tiny("llama")
    small = shrink(hub.read_model_config(target) | {"num_hidden_layers": 2}, 100)
    drafter = shrink_drafter(hub.read_model_config(tiny_drafter(kind, target, num_hidden_layers=1)), small)
    config = make_config(model="m", method=kind.partition("_")[0], draft_model="d", load_dummy=True)
    config = replace(config, tensor_parallel_size=2, pipeline_parallel_size=2)
    assert footprint(small, config, "float32", 1, 0, drafter).drafter_bytes
