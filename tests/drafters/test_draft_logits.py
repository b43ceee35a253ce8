"""A fault in a drafter only lowers acceptance, so its logits are held to independent forwards."""

import pytest
import torch

from tests.drafters.harness import NUM_DRAFTS, PROMPTS, RealRig, random_drafter
from tests.support.devices import CUDA, GFX950_ONCE, run_on
from tests.support.drafters import MTP_FAMILIES, oracle_drafts
from tests.support.tiers import EXHAUSTIVE

STANDARD_PATH = {"ATOMLIKE_MONO_ENABLE": "0"}
# Every step then drafts, and one draft in two steps or so is kept, so the cache has rejected rows to replace.
FORCED = {"dtype": "float32", "num_speculative_tokens": NUM_DRAFTS, "spec_decode_acceptance_length": 1.5}
DRAFTERS = [
    *((family, "mtp", {}) for family in MTP_FAMILIES),
    ("llama", "eagle3", {}),
    ("qwen3_next", "eagle3", {"taps": None, "fc_norm": True, "norm_output": True}),
    ("qwen3", "eagle3_speculators", {"norm_before_residual": True}),
    ("qwen3", "eagle3_deepspec", {}),
    ("deepseek_v3", "eagle3_mla", {}),
    ("kimi_k3", "dspark_mla", {}),
    ("deepseek_v3", "dspark_mla", {"fc_norm": True}),
    ("qwen3", "dspark_gqa", {}),
    ("qwen3", "dspark_sglang", {}),
]


def check_drafts(rig, model, settings, prompt, max_tokens, within):
    """Decodes one prompt, and compares every round of drafts with the oracle's. Returns how many it had."""
    logits, first = rig.watch_draft_logits(), len(rig.plans)
    known, rounds = prompt + rig.greedy(prompt, max_tokens), 0
    num_known = len(prompt)
    for plan, output in zip(rig.plans[first:], rig.outputs[first:], strict=True):
        num_known += len(output.sampled_token_ids) - sum(output.num_rejected)
        if plan.num_to_draft and num_known <= len(known):
            drafts = output.draft_token_ids[0]
            wanted = oracle_drafts(
                settings["method"], model, settings.get("draft_model"), known[:num_known], len(drafts)
            )
            ours = torch.stack([logits.pop(0) for _ in drafts]).cpu()
            torch.testing.assert_close(ours, wanted.logits, rtol=0, atol=within)
            assert drafts == list(wanted.token_ids)
            rounds += 1
    return rounds


@pytest.mark.parametrize(("family", "kind", "changes"), DRAFTERS, ids=str)
def test_draft_logits_match_the_oracle_after_chunks_and_rejections(family, kind, changes):
    model, settings = random_drafter(family, kind, **changes)
    rig = RealRig(model, STANDARD_PATH, max_num_batched_tokens=9, **settings, **FORCED)
    assert check_drafts(rig, model, settings, PROMPTS[0], 10, within=2e-4) >= 4
    on_mono = RealRig(model, max_num_batched_tokens=9, **settings, **FORCED)
    on_mono.greedy(PROMPTS[0], 10)
    assert [each.draft_token_ids for each in on_mono.outputs] == [
        each.draft_token_ids for each in rig.outputs
    ]
    drafting = [program for key, program in on_mono.runner.mono._programs.items() if isinstance(key, tuple)]
    assert len(drafting) >= 2 and all(each.segments == 1 and not each.launched for each in drafting)


def test_later_passes_reuse_a_selection_that_is_not_full():
    model, settings = random_drafter("glm_moe_dsa", "mtp")
    rig = RealRig(model, STANDARD_PATH, **settings, **FORCED)
    assert check_drafts(rig, model, settings, PROMPTS[0][:5], 4, within=2e-4)


@pytest.mark.parametrize(
    ("family", "kind"), [("glm4_moe", "mtp"), ("llama", "eagle3"), ("qwen3", "dspark_gqa")]
)
def test_a_prefix_hit_gives_the_same_drafts_even_if_the_prompts_part_at_a_block_boundary(family, kind):
    model, settings = random_drafter(family, kind)
    rig = RealRig(model, STANDARD_PATH, **settings, **FORCED)
    rig.greedy(PROMPTS[0], 2)
    assert check_drafts(rig, model, settings, PROMPTS[0][:12] + PROMPTS[1][:2], 4, within=2e-4)
    assert rig.answers[1].cached == (12 if kind == "dspark_gqa" else 8)


@pytest.mark.parametrize(("family", "kind"), [("kimi_k3", "dspark_mla"), ("qwen3", "dspark_gqa")])
def test_confidences_match_the_oracle(family, kind):
    model, settings = random_drafter(family, kind)
    rig = RealRig(model, dtype="float32", dspark_config={"confidence_schedule": True}, **settings)
    known = PROMPTS[0] + rig.greedy(PROMPTS[0], 10)
    step, output = next((i, each) for i, each in enumerate(rig.outputs) if each.draft_confidences)
    wanted = oracle_drafts("dspark", model, settings["draft_model"], known[: len(PROMPTS[0]) + step + 1], 5)
    assert output.draft_confidences[0] == pytest.approx(list(map(float, wanted.confidences)), abs=1e-4)


def _on_device(device, family, kind):
    model, settings = random_drafter(family, kind)
    rig = RealRig(model, {"ATOMLIKE_ENABLE_REPLAYSSM": "1"}, device=device, **settings, **FORCED)
    assert rig.info.async_scheduling and rig.info.mono.enabled
    assert check_drafts(rig, model, settings, PROMPTS[0][:6], 9, within=2e-3) >= 3
    assert all(output.mono for output in rig.outputs[1:]) and rig.runner.mono.info.enabled
    assert "reference" not in rig.info.ops.values()


@pytest.mark.parametrize("device", [GFX950_ONCE, CUDA])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("kimi_k3", "dspark_mla"),
        pytest.param("llama", "eagle3", marks=EXHAUSTIVE),
        pytest.param("qwen3_next", "mtp", marks=EXHAUSTIVE),
        pytest.param("deepseek_v3", "mtp", marks=EXHAUSTIVE),
        pytest.param("deepseek_v4", "mtp", marks=EXHAUSTIVE),
        pytest.param("glm_moe_dsa", "mtp", marks=EXHAUSTIVE),
        pytest.param("qwen3", "dspark_gqa", marks=EXHAUSTIVE),
    ],
)
def test_the_gpu_path_drafts_as_the_oracle_does(device, family, kind):
    run_on(device, _on_device, family, kind)
