"""Turns any recipe into one that a laptop can run offline, with the same roles on a tiny random model."""

import json
import string
import zlib
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from atomlike import envs
from atomlike.deploy.layout import LOOPBACK
from atomlike.deploy.recipe import HardwareSection, ModelSection, Recipe, Role, RoleName
from atomlike.deploy.shrink import shrink, shrink_drafter
from atomlike.deploy.tiers import spaces
from atomlike.deploy.words import WORDS
from atomlike.models.drafter_spec import read_drafter

_END = "<|end|>"
_UNKNOWN = "<|unknown|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_VOCAB_SIZE = 384
_CONTEXT = 8192
_TIER_GIB = 0.125
_CAPS = {
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 2,
    "data_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "max_model_len": _CONTEXT,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,
}
# These describe the real checkpoint or the real hardware, so a rehearsal drops them.
_DROPPED_FLAGS = (
    "hf_overrides",
    "num_kv_blocks",
    "gpu_memory_utilization",
    "chat_template",
    "draft_revision",
    "tokenizer",
    "tokenizer_revision",
    "generation_config",
    "kv_offload_config",  # `_small_tiers` takes its place.
)
_DROPPED_SWITCHES = (envs.BACKEND.name, envs.HOST_IP.name, envs.CPU_ISA.name)


def rehearsal(recipe: Recipe, folder: Path, store_port: int = 50051) -> Recipe:
    """Writes the tiny model into `folder`, and returns the recipe that serves it.

    Its disk tiers are in `folder` too, and its Mooncake Store is at `store_port` on loopback.
    """
    small = _write_model(recipe.model_config(next(iter(recipe.roles))), folder)
    roles = {
        name: replace(
            _small_role(role, recipe.model.name, _write_drafter(recipe, name, small, folder)),
            tiers=_small_tiers(recipe, name, folder / "tiers", store_port),
        )
        for name, role in recipe.roles.items()
    }
    return replace(
        recipe,
        model=ModelSection(name=str(folder)),
        hardware=HardwareSection(device="cpu"),
        roles=roles,
        router=replace(recipe.router, etcd=[]),
    )


def withheld_variables() -> dict[str, None]:
    """What a rehearsal must not inherit, because LMCache's settings may name a real disk or store."""
    return dict.fromkeys(name for name in envs.for_child() if name.startswith("LMCACHE_"))


def _small_tiers(recipe: Recipe, name: RoleName, folder: Path, store_port: int) -> dict[str, Any]:
    tiers = recipe.tiers(name)
    small: dict[str, Any] = {"host_gib": min(tiers.host_gib, _TIER_GIB)} if tiers.host_gib else {}
    if tiers.disk_path:
        small |= {"disk_path": str(folder), "disk_gib": min(tiers.disk_gib, _TIER_GIB)}
    if tiers.mooncake_master:
        lent = min(tiers.mooncake_gib, _TIER_GIB)
        small |= {"mooncake_master": f"{LOOPBACK}:{store_port}", "mooncake_gib": lent}
    if tiers.lmcache is not None:  # Its other settings may name a remote store.
        small["lmcache"] = {"local_cpu": True, "max_local_cpu_size": _TIER_GIB}
        if any(space.tier == "lmcache" and space.folder for space in spaces(recipe, name)):
            small["lmcache"] |= {"local_disk": str(folder), "max_local_disk_size": _TIER_GIB}
    # A tiny model computes a block sooner than it can load one, so it would skip every load.
    return small and small | {"min_load_tokens": 0, "save": tiers.save, "load": tiers.load}


def _small_role(role: Role, model_name: str, draft_folder: Path) -> Role:
    flags: dict[str, Any] = {"served_model_name": model_name, "max_num_seqs": _CAPS["max_num_seqs"]}
    flags |= {name: value for name, value in role.flags.items() if name not in _DROPPED_FLAGS}
    flags |= {name: min(flags[name], cap) for name, cap in _CAPS.items() if flags.get(name)}
    flags |= {"load_dummy": True, "threads": 1}
    if flags.get("draft_model"):
        flags["draft_model"] = str(draft_folder)
    if transfer := flags.get("kv_transfer_config"):
        flags["kv_transfer_config"] = transfer | {"protocol": "tcp", "ib_device": "", "handshake_port": 0}
        if transfer.get("kv_connector") == "moriio":  # It needs RDMA.
            flags["kv_transfer_config"]["kv_connector"] = "shm"
    if events := flags.get("kv_events_config"):
        endpoints = dict.fromkeys(("endpoint", "replay_endpoint"), f"tcp://{LOOPBACK}:*")
        flags["kv_events_config"] = events | endpoints
    switches = {name: value for name, value in role.switches.items() if name not in _DROPPED_SWITCHES}
    return Role(replicas=role.replicas, flags=flags, switches=switches, env={"HF_HUB_OFFLINE": "1"})


def _write_drafter(recipe: Recipe, name: RoleName, target: dict[str, Any], folder: Path) -> Path:
    """Returns the folder that stands in for the role's --draft-model. Equal drafters share one."""
    config = recipe.engine_config(name)
    if not config.has_drafter or not config.draft_model:
        return folder
    if config.method == "mtp":
        # Its layer is like the target's, whose checkpoint may have been stripped of it.
        small = target | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    else:
        stated = recipe.draft_config(name)
        read_drafter(config, recipe.model_config(name), stated)  # Shrinking would hide a misfit.
        assert stated is not None
        small = shrink_drafter(stated, target)
    text = json.dumps(small)
    draft_folder = folder / f"drafter-{zlib.crc32(text.encode()):08x}"
    draft_folder.mkdir(exist_ok=True)
    (draft_folder / "config.json").write_text(text)
    return draft_folder


def _write_model(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    tokenizer = _tokenizer()
    small = shrink(config, tokenizer.get_vocab_size()) | {"max_position_embeddings": _CONTEXT}
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(small))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": _END, "chat_template": _CHAT_TEMPLATE})
    )
    return small


def _tokenizer() -> Tokenizer:
    """Its tokens are pieces of common words, never parts of characters, so random tokens are readable."""
    tokenizer = Tokenizer(models.BPE(unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB_SIZE,
        special_tokens=[_UNKNOWN, "<|start|>", _END],  # at the ids that `shrink` gives pad, BOS and EOS
        initial_alphabet=list(string.ascii_letters + string.digits + string.punctuation),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["\n " + " ".join(WORDS)], trainer)
    return tokenizer
