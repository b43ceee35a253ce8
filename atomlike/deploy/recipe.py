"""The recipe schema: one model on one kind of hardware, served by roles behind a router."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from atomlike import envs, hub
from atomlike.config import EngineConfig, KVOffloadConfig, make_config
from atomlike.deploy.document import YamlValue, open_document
from atomlike.deploy.hardware import Device
from atomlike.deploy.options import Flags, Switches, Tiers, VariableName, Variables
from atomlike.deploy.placement import Demand, Placement, place
from atomlike.errors import ConfigError
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.models.drafter_spec import blaming_drafter, read_drafter
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import check_layout
from atomlike.other_formats import OtherFormatError
from atomlike.server.router.policy import Policy
from atomlike.server.settings import ServerConfig, make_server_config

VERSION = 1
MAX_RESTARTS = 1000
LOCAL_IMAGE = "atomlike:latest"
# The --router-mode of Dynamo's frontend for each policy that it has.
DYNAMO_MODES = {"kv_aware": "kv", "round_robin": "round-robin", "least_loaded": "least-loaded"}
RoleName = Literal["prefill", "decode", "unified"]
_FIXED_PORT = re.compile(r"tcp://\*:\d+")  # a ZeroMQ endpoint that binds one port
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}

# A name must be short enough that a Kubernetes name can add a role and a replica number to it.
_Name = Annotated[
    str,
    Meta(
        pattern=r"^[a-z]([a-z0-9-]{0,38}[a-z0-9])?\Z",
        description="up to 40 of a-z, 0-9 and -, a letter first",
    ),
]
_Word = Annotated[str, Meta(pattern=r"^[\w.,:-]+\Z", description="one word")]
_Url = Annotated[
    str, Meta(pattern=r"^(https?://)?[^\s/@]+\Z", description="an address such as http://etcd:2379")
]
_Count = Annotated[int, Meta(ge=1, le=1024)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Seconds = Annotated[float, Meta(ge=0, le=86400)]


class ModelSection(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(pattern=r"^[^-]", description="a hub id or a folder")]
    revision: Annotated[str, Meta(min_length=1)] | None = None
    config: dict[str, Any] | None = None  # stands in for config.json, to validate, plan and rehearse
    draft_configs: dict[str, dict[str, Any]] = {}  # the same for each drafter, by its --draft-model


class HardwareSection(Struct, frozen=True, kw_only=True):
    device: Device
    devices_per_node: _Count = 8
    servers_per_node: _Count | None = None  # The default is as many as its GPUs hold, or one on a CPU.
    memory_gb: _Positive | None = None  # of one device; the default is the GPU's or this machine's
    bandwidth_gb_s: _Positive | None = None
    host_memory_gb: _Positive | None = None  # of one GPU node, for the KV tiers in memory
    disk_gb: _Positive | None = None  # what one node has for the KV tiers on disk


class Role(Struct, frozen=True, kw_only=True):
    replicas: _Count = 1
    nodes: _Count = 1  # how many nodes each replica spans
    flags: Flags = {}
    tiers: Tiers = {}  # keys of `kv_offload_config`, over any that the flags give
    switches: Switches = {}
    env: Variables = {}


class RouterSection(Struct, frozen=True, kw_only=True):
    kind: Literal["atomlike", "dynamo"] | None = None  # The default is atomlike's.
    policy: Policy | None = None
    etcd: list[_Url] = []  # where Dynamo's processes find each other; without it they use a folder
    migration_limit: Annotated[int, Meta(ge=0, le=1000)] | None = None  # of Dynamo's frontend


class RestartsSection(Struct, frozen=True, kw_only=True):
    """What `up` and the rendered scripts do when a server or the router dies."""

    limit: Annotated[int, Meta(ge=0, le=MAX_RESTARTS)] = 3  # for each process, in a row
    backoff_s: _Seconds = 1  # the wait before the first restart, which doubles for each further one
    max_backoff_s: _Seconds = 60
    reset_after_s: Annotated[int, Meta(ge=1, le=10**9)] = 600  # A process this long healthy starts afresh.

    def delay_s(self, restart: int) -> float:
        """Returns the wait before a restart. The first restart is number 1."""
        return min(self.backoff_s * 2.0 ** (restart - 1), max(self.backoff_s, self.max_backoff_s))


class SecretReference(Struct, frozen=True, kw_only=True):
    """Where a secret's value is kept. `variable` and `key` default to the name that the servers read."""

    variable: VariableName | None = None
    kubernetes_secret: _Word = "atomlike"
    key: _Word | None = None


class SlurmSection(Struct, frozen=True, kw_only=True):
    partition: _Word | None = None
    account: _Word | None = None
    time_limit: _Word | None = None
    memory: _Word | None = "0"  # Slurm reads 0 as all of a node's memory, which --exclusive does not grant.
    srun_flags: list[str] = []


class Toleration(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """A taint that pods tolerate, in Kubernetes' own terms."""

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None

    def __post_init__(self) -> None:
        if self.operator == "Exists" and self.value:
            raise ConfigError("the operator Exists takes no value")
        if self.operator != "Exists" and not self.key:
            raise ConfigError("a toleration needs a key, or else the operator Exists")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            raise ConfigError("tolerationSeconds needs the effect NoExecute")


class KubernetesSection(Struct, frozen=True, kw_only=True):
    image: str = LOCAL_IMAGE
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[_Word] = []
    cache_volume: _Word | None = None  # a PersistentVolumeClaim
    tier_volume: Literal["empty_dir", "host_path", "claim"] = "empty_dir"  # what holds a disk tier
    tier_storage_class: _Word | None = None  # of that claim; the default is the cluster's
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] | None = None  # The default tolerates the usual taint of GPU nodes.
    host_network: bool = False
    annotations: dict[str, str] = {}  # of each server's pod, such as the networks that Multus attaches
    resources: dict[str, str] = {}  # the limits of each server's pod, besides its GPUs
    requests: dict[str, str] = {}
    router_requests: dict[str, str] = {}


class Recipe(Struct, frozen=True, kw_only=True):
    version: int
    name: _Name | None = None  # the default comes from the file's name
    description: str = ""
    run_on_hardware: bool = False
    model: ModelSection
    hardware: HardwareSection
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    roles: dict[RoleName, Role]
    router: RouterSection = field(default_factory=RouterSection)
    restarts: RestartsSection = field(default_factory=RestartsSection)
    secrets: dict[VariableName, SecretReference] = {}
    slurm: SlurmSection = field(default_factory=SlurmSection)
    kubernetes: KubernetesSection = field(default_factory=KubernetesSection)

    @property
    def on_gpu(self) -> bool:
        return self.hardware.device != "cpu"

    @property
    def server_roles(self) -> list[RoleName]:
        """The role of each server, so one for each replica."""
        return [name for name, role in self.roles.items() for _ in range(role.replicas)]

    @property
    def served_model_name(self) -> str:
        """The name under which the servers that decode list the model."""
        return self.server_config(list(self.roles)[-1]).model_names(self.model.name)[0]

    @property
    def uses_dynamo(self) -> bool:
        return self.router.kind == "dynamo"

    @property
    def discovers_by_folder(self) -> bool:
        """Whether the processes are Dynamo's, and find each other through a folder on one host."""
        return self.uses_dynamo and not self.router.etcd

    @property
    def routed(self) -> bool:
        """Whether there is a router, as there is in front of more than one server, or of Dynamo's workers."""
        return self.uses_dynamo or sum(role.replicas for role in self.roles.values()) > 1

    @property
    def needs_one_host(self) -> bool:
        """Whether it is one server on one node, or its KV transport or its discovery cannot cross hosts."""
        if self.discovers_by_folder:
            return True
        name, role = next(iter(self.roles.items()))
        transfer = self.engine_config(name).kv_transfer_config
        if transfer:
            return not TRANSPORTS[transfer.kv_connector].crosses_hosts
        return not self.routed and role.nodes == 1

    @property
    def forced_acceptance_length(self) -> float | None:
        """The largest among the roles, as a router reports it."""
        lengths = (self.engine_config(name).forced_acceptance_length for name in self.roles)
        return max(filter(None, lengths), default=None)

    @property
    def placements(self) -> list[Placement]:
        """Where each server runs, in the order of the roles and their replicas."""
        demands = [self._demand(name) for name, role in self.roles.items() for _ in range(role.replicas)]
        most = self.hardware.servers_per_node or (len(demands) if self.on_gpu else 1)
        return place(demands, self.hardware.devices_per_node, most)

    def _demand(self, name: RoleName) -> Demand:
        role, config = self.roles[name], self.engine_config(name)
        transfer, events = config.kv_transfer_config, config.kv_events_config
        # A server that chooses its own GPUs or ports could clash with a neighbour.
        chooses = any(variable.endswith("_VISIBLE_DEVICES") for variable in role.env) or bool(
            transfer and transfer.handshake_port
        )
        if events and events.enable_kv_cache_events:
            chooses |= any(map(_FIXED_PORT.fullmatch, (events.endpoint, events.replay_endpoint or "")))
        return Demand(role.nodes, self.replica_ranks(name) * self.on_gpu, alone=chooses or role.nodes > 1)

    @property
    def nodes(self) -> int:
        return 1 if self.needs_one_host else max(placement.nodes.stop for placement in self.placements)

    def flags(self, name: RoleName, interface: str = "*") -> dict[str, Any]:
        """Returns a role's flags, including those that the rest of the recipe implies.

        KV events that the router needs are published on `interface`.
        """
        flags: dict[str, Any] = {"device": "cuda" if self.on_gpu else "cpu"} | self.roles[name].flags
        flags |= {"revision": self.model.revision} if self.model.revision else {}
        if tiers := self.roles[name].tiers:
            flags["kv_offload_config"] = (flags.get("kv_offload_config") or {}) | tiers
        if self.routed and self.router.policy == "kv_aware" and not self.uses_dynamo:
            # The router learns the ports from /server_info, so any free ones will do.
            events = dict.fromkeys(("endpoint", "replay_endpoint"), f"tcp://{interface}:*")
            given = flags.get("kv_events_config") or {}
            flags["kv_events_config"] = {"enable_kv_cache_events": True} | events | given
        if name in _KV_ROLES:
            transfer = self.roles[name].flags.get("kv_transfer_config", {})
            return flags | {"kv_transfer_config": {"kv_role": _KV_ROLES[name]} | transfer}
        return flags

    def engine_config(self, name: RoleName) -> EngineConfig:
        return make_config(model=self.model.name, **_fields_of(EngineConfig, self.flags(name)))

    def tiers(self, name: RoleName) -> KVOffloadConfig:
        """Returns a role's KV tiers, however the recipe gives them."""
        return self.engine_config(name).kv_offload_config or KVOffloadConfig()

    def server_config(self, name: RoleName) -> ServerConfig:
        return make_server_config(**_fields_of(ServerConfig, self.flags(name)))

    def model_config(self, name: RoleName) -> dict[str, Any]:
        """Returns the recipe's `model.config`, or else the checkpoint's, with the role's overrides."""
        stated = self.model.config or _checkpoint_config(self.model.name, self.model.revision, "model.config")
        return text_config(stated, self.roles[name].flags.get("hf_overrides"))

    def draft_config(self, name: RoleName) -> dict[str, Any] | None:
        """The same for a role's drafter. It is None unless that has a checkpoint of its own."""
        config = self.engine_config(name)
        if not config.has_drafter or config.draft_model in (None, self.model.name):
            return None
        assert config.draft_model is not None
        with blaming_drafter(config):
            return self.model.draft_configs.get(config.draft_model) or _checkpoint_config(
                config.draft_model, config.draft_revision, "model.draft_configs"
            )

    def replica_ranks(self, name: RoleName) -> int:
        config = self.engine_config(name)
        return config.ranks * config.data_parallel_size

    def ranks(self, *names: RoleName) -> int:
        """Counts the ranks in all replicas of these roles, or of every role. On GPUs, each takes one."""
        chosen = [name for name in self.roles if name in names or not names]
        return sum(self.roles[name].replicas * self.replica_ranks(name) for name in chosen)


def _checkpoint_config(name: str, revision: str | None, recipe_key: str) -> dict[str, Any]:
    try:
        folder = hub.cached(name, revision) or hub.locate(name, revision)
    except OtherFormatError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{error}; without it, the recipe needs `{recipe_key}`") from None
    return hub.read_model_config(folder)


def _fields_of(settings: type[Struct], flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in settings.__struct_fields__}


def load_recipe(file: Path) -> Recipe:
    top = open_document(file, VERSION)
    recipe: Recipe = top.read(Recipe)
    from_file = re.sub("[^a-z0-9]+", "-", f"atomlike-{file.stem.lower()}")[:40].strip("-")
    role_order: tuple[RoleName, ...] = ("prefill", "decode", "unified")
    roles = {name: recipe.roles[name] for name in role_order if name in recipe.roles}
    recipe = replace(recipe, name=recipe.name or from_file, roles=roles)
    check_recipe(recipe, top)
    return recipe


def check_recipe(recipe: Recipe, top: YamlValue) -> None:
    """Refuses settings that are each valid but cannot work together."""
    if set(recipe.roles) not in ({"unified"}, {"prefill", "decode"}):
        raise top.at("roles").error("expected either `unified`, or both `prefill` and `decode`")
    # Reading a recipe never asks the hub. A GPU recipe is checked against any copy that is at hand, because
    # a wrong layout would otherwise show only on the cluster.
    known = recipe.model.config or (recipe.on_gpu and hub.cached(recipe.model.name, recipe.model.revision))
    for name in recipe.roles:
        with top.at("model", "config").blamed():
            spec = read_spec(recipe.model_config(name)) if known else None
        with top.at("roles", name, "flags").blamed():
            _without_tiers(recipe, name).engine_config(name)
        with top.at("roles", name, "tiers").blamed():
            recipe.engine_config(name)
        with top.at("roles", name, "flags").blamed():
            config = recipe.engine_config(name)
            recipe.server_config(name)
            if spec is not None:
                check_layout(spec, config)
            if spec is not None and config.has_drafter and _is_drafter_known(recipe, config):
                read_drafter(config, recipe.model_config(name), recipe.draft_config(name))
    for variable in recipe.secrets:
        if variable.startswith(envs.PREFIX) and variable not in envs.SWITCHES:
            raise top.at("secrets", variable).unknown("switch", variable, envs.SWITCHES)
    for refused, keys, reason in itertools.chain(_router_refusals(recipe), _refusals(recipe)):
        if refused:
            raise top.at(*keys.split(".")).error(reason)


def _without_tiers(recipe: Recipe, name: RoleName) -> Recipe:
    role = recipe.roles[name]
    flags = role.flags | ({"kv_offload_config": None} if role.tiers else {})
    return replace(recipe, roles=recipe.roles | {name: replace(role, flags=flags, tiers={})})


def _is_drafter_known(recipe: Recipe, config: EngineConfig) -> bool:
    name = config.draft_model
    if name is None or name == recipe.model.name or recipe.model.draft_configs.get(name):
        return True
    return recipe.on_gpu and hub.cached(name, config.draft_revision) is not None


def _router_refusals(recipe: Recipe) -> Iterator[tuple[bool, str, str]]:
    router = recipe.router
    if not recipe.uses_dynamo:
        yield bool(router.etcd), "router.etcd", "this needs `kind: dynamo`"
        yield router.migration_limit is not None, "router.migration_limit", "this needs `kind: dynamo`"
        for name in recipe.roles if recipe.routed and router.policy == "kv_aware" else ():
            events = recipe.engine_config(name).kv_events_config
            yield (
                not (events and events.is_enabled),
                f"roles.{name}.flags",
                "the policy kv_aware needs the KV events that kv_events_config turns off",
            )
        return
    yield (
        router.policy not in (None, *DYNAMO_MODES),
        "router.policy",
        f"Dynamo's frontend has no such policy; expected one of {', '.join(DYNAMO_MODES)}",
    )
    yield (
        envs.API_KEY.name in recipe.secrets,
        f"secrets.{envs.API_KEY.name}",
        "Dynamo's frontend checks no key, so this would protect nothing; put a gateway in front of it",
    )
    yield (
        recipe.discovers_by_folder and _exceeds_one_node(recipe),
        "router",
        "the servers need several nodes, across which Dynamo's processes find each other through etcd; "
        "give its address as `etcd`",
    )


def _exceeds_one_node(recipe: Recipe) -> bool:
    spread = any(role.nodes > 1 for role in recipe.roles.values())
    return spread or (recipe.on_gpu and recipe.ranks() > recipe.hardware.devices_per_node)


def _refusals(recipe: Recipe) -> Iterator[tuple[bool, str, str]]:
    """Yields each rule as (whether it is broken, the key to blame, the reason)."""
    per_node = recipe.hardware.devices_per_node
    transfers = {name: recipe.engine_config(name).kv_transfer_config for name in recipe.roles}
    for name, role in recipe.roles.items():
        ranks, transfer = recipe.replica_ranks(name), transfers[name]
        yield ranks % role.nodes != 0, f"roles.{name}.nodes", f"{ranks} ranks do not divide among these nodes"
        yield (
            role.nodes > 1 and recipe.engine_config(name).data_parallel_size > 1,
            f"roles.{name}.nodes",
            "data-parallel-size works on one node; across nodes, use `replicas`",
        )
        yield (
            recipe.on_gpu and ranks > role.nodes * per_node,
            f"roles.{name}",
            f"a replica has {ranks} ranks, but {role.nodes} node(s) have {role.nodes * per_node} devices",
        )
        yield (
            (transfer.kv_role if transfer else None) != _KV_ROLES.get(name),
            f"roles.{name}.flags",
            f"kv_role contradicts the role {name!r}; leave it out",
        )
    sender, receiver = transfers.get("prefill"), transfers.get("decode")
    if sender is None or receiver is None:
        return
    for key in "kv_connector", "protocol":
        ours, theirs = getattr(receiver, key), getattr(sender, key)
        agree = ours == theirs or {ours, theirs} == {"auto", "rdma"}  # Both take RDMA where it is usable.
        yield not agree, "roles.decode.flags", f"{key} is {ours!r} here, but {theirs!r} for prefill"
    crossing = [name for name, transport in TRANSPORTS.items() if transport.crosses_hosts]
    yield (
        recipe.needs_one_host and _exceeds_one_node(recipe),
        "roles.prefill.flags",
        f"the {sender.kv_connector} connector needs every server on one node; "
        f"set kv_transfer_config.kv_connector to {' or '.join(crossing)}",
    )
    yield (
        not recipe.needs_one_host and envs.PD_SECRET.name not in recipe.secrets,
        "secrets",
        f"P/D across hosts needs {envs.PD_SECRET.name} under `secrets`",
    )
