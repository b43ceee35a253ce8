"""The schema of a cell: a recipe, a workload and concurrencies, with variants and gates.

A variant is a set of changes to the recipe, and the first variant is the control with which the others are
compared. A gate is a pass-or-fail check on the measured figures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from atomlike.bench.load import Measurement
from atomlike.bench.scrape import server_figures
from atomlike.bench.settings import Workload
from atomlike.bench.summary import Devices, summarize
from atomlike.deploy.document import YamlValue, open_document
from atomlike.deploy.options import Flags, Switches, Tiers, VariableName, Variables
from atomlike.deploy.recipe import (
    ModelSection,
    Recipe,
    RoleName,
    RouterSection,
    SecretReference,
    check_recipe,
    load_recipe,
)
from atomlike.errors import ConfigError

VERSION = 1
DEFAULT_VARIANT = "default"
_MIN_ROUNDS = 8  # With fewer, a confidence interval is itself too uncertain.
_ROUND_SEED_STEP = 1_000_003  # NumPy would split a seed of over 32 bits, and it could equal a warm-up's.
_FIGURES = [*summarize(Measurement([], 1), Devices()), *server_figures({}, {})]

# Names become parts of file names.
_Name = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9][\w-]{0,79}\Z", description="up to 80 letters, digits, _ and -")
]
_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Share = Annotated[float, Meta(ge=0, le=1)]


def _read_figure(place: YamlValue) -> str:
    if place.text() not in _FIGURES:
        raise place.unknown("figure", place.text(), _FIGURES)
    return place.text()


def _read_path(place: YamlValue) -> Path:
    return place.file.parent / Path(place.text()).expanduser()


def _read_workload(place: YamlValue) -> Workload:
    workload: Workload = place.read(Workload)
    if workload.max_concurrency is not None:
        raise place.error("max_concurrency is set by the cell's `concurrency`")
    if workload.dataset_path is None:
        return workload
    return replace(workload, dataset_path=str(place.file.parent / Path(workload.dataset_path).expanduser()))


def _read_mono(place: YamlValue) -> bool | list[str]:
    return place.read(list[str]) if isinstance(place.plain(), list) else place.read(bool)


class RoleChanges(Struct, frozen=True, kw_only=True):
    flags: Flags = {}
    tiers: Tiers = {}
    switches: Switches = {}
    env: Variables = {}


class Overrides(RoleChanges, frozen=True, kw_only=True):
    """Changes to a recipe. Those for every role apply first, and then those under `roles`."""

    model: ModelSection | None = None
    router: RouterSection | None = None
    secrets: dict[VariableName, SecretReference] = {}
    roles: dict[RoleName, RoleChanges] = {}


class Bound(Struct, frozen=True, kw_only=True):
    figure: Annotated[str, _read_figure]
    variant: str | None = None  # default: every variant that the gate can apply to
    min: float | None = None
    max: float | None = None


class Baseline(Struct, frozen=True, kw_only=True):
    throughput_drop: _Share = 0.05
    latency_rise: Annotated[float, Meta(ge=0)] = 0.10


class Gsm8k(Struct, frozen=True, kw_only=True):
    min: _Share
    shots: Annotated[int, Meta(ge=0, le=64)] = 5
    max_tokens: _Count = 512
    limit: _Count | None = None  # the most problems to score
    data: Annotated[Path | None, _read_path] = None  # JSON lines; default: the hub's copy


class Gates(Struct, frozen=True, kw_only=True):
    error_rate: _Share = 0.0
    mono: Annotated[bool | list[str], _read_mono] = False  # in every variant, or in those listed
    bounds: list[Bound] = []  # on a figure itself
    ratios: list[Bound] = []  # on a figure divided by the control's
    baseline: Baseline | None = None
    gsm8k: Gsm8k | None = None


class CellSpec(Struct, frozen=True, kw_only=True):
    name: _Name
    description: str = ""
    recipe: Annotated[Path, _read_path]
    rehearse: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    variants: dict[_Name, Overrides] = {}  # the first is the control
    workload: Annotated[Workload, _read_workload]
    concurrency: list[_Count]
    # the number of unmeasured streams that decode throughout
    decode_load: Annotated[int, Meta(ge=0, le=4096)] = 0
    # Send the workload once without measuring it, and then empty the pools, so that only the tiers have it.
    warm_pass: bool = False
    # With several, the variants are all up at once and take turns, so that drift affects them equally.
    rounds: Annotated[int, Meta(ge=1, le=1000)] = 1
    gates: Gates = field(default_factory=Gates)


class _CellFile(Struct, frozen=True, kw_only=True):
    version: int
    cells: list[CellSpec]


@dataclass(frozen=True)
class Cell:
    spec: CellSpec
    recipes: dict[str, Recipe]  # by variant, the control first
    file: Path

    def workload(self, concurrency: int, round_number: int = 0) -> Workload:
        """Each concurrency and round has its own seed, so that its prompts are not yet cached."""
        stated = self.spec.workload
        usual = None if stated.dataset_name == "mooncake" else 10 * concurrency
        return replace(
            stated,
            max_concurrency=concurrency,
            num_prompts=stated.num_prompts or usual,
            num_warmups=0 if round_number else stated.num_warmups,
            seed=stated.seed + concurrency + round_number * _ROUND_SEED_STEP,
        )


def load_cells(files: Sequence[Path], dataset: Path | None = None) -> list[Cell]:
    """`dataset` replaces the `dataset-path` of every cell that has one."""
    cells: dict[str, Cell] = {}
    for file in files:
        top = open_document(file, VERSION)
        specs = top.read(_CellFile).cells
        if not specs:
            raise top.at("cells").error("expected at least one cell")
        for spec, place in zip(specs, top.at("cells").items(), strict=True):
            if spec.name in cells:
                raise place.at("name").error(f"{cells[spec.name].file} also has a cell {spec.name!r}")
            if dataset and spec.workload.dataset_path:
                spec = replace(spec, workload=replace(spec.workload, dataset_path=str(dataset)))
            cells[spec.name] = _resolve(spec, place)
    return list(cells.values())


def _resolve(spec: CellSpec, place: YamlValue) -> Cell:
    if not spec.recipe.is_file():
        raise place.at("recipe").error(f"there is no file {spec.recipe}; paths start at this file's folder")
    base = _overridden(load_recipe(spec.recipe), spec.overrides, place.at("overrides"))
    recipes = {
        name: _overridden(base, changes, place.at("variants", name))
        for name, changes in spec.variants.items()
    }
    cell = Cell(spec, recipes or {DEFAULT_VARIANT: base}, place.file)
    if not spec.concurrency or len(set(spec.concurrency)) < len(spec.concurrency):
        raise place.at("concurrency").error("expected one or more different numbers")
    if 1 < spec.rounds < _MIN_ROUNDS:
        raise place.at("rounds").error(f"expected 1, or at least {_MIN_ROUNDS} for a confidence interval")
    if spec.rounds > 1 and len(recipes) > 1 and base.on_gpu and not spec.rehearse:
        raise place.at("rounds").error("variants that take turns are all up at once, and cannot share GPUs")
    if spec.warm_pass and any(recipe.uses_dynamo for recipe in cell.recipes.values()):
        raise place.at("warm-pass").error(
            "a warm pass needs /reset_prefix_cache, which Dynamo's workers lack"
        )
    if error := next(_gate_errors(spec.gates, list(cell.recipes), place.at("gates")), None):
        raise error
    for name, recipe in cell.recipes.items():
        if spec.gates.gsm8k and recipe.forced_acceptance_length is not None:
            raise place.at("gates", "gsm8k").error(
                f"the variant {name!r} forces acceptance, so its text is meaningless; "
                "score accuracy in a cell that does not"
            )
    return cell


def _gate_errors(gates: Gates, variants: list[str], place: YamlValue) -> Iterator[ConfigError]:
    """Yield an error for each gate that could never apply to anything."""
    for name in gates.mono if isinstance(gates.mono, list) else ():
        if name not in variants:
            yield place.at("mono").unknown("variant", name, variants)
    if gates.ratios and len(variants) < 2:
        yield place.at("ratios").error("a ratio needs two `variants`, of which the first is the control")
    for key, bounds, eligible in ("bounds", gates.bounds, variants), ("ratios", gates.ratios, variants[1:]):
        for bound, entry in zip(bounds, place.at(key).items(), strict=False):
            if bound.min is None and bound.max is None:
                yield entry.error("expected `min` or `max`")
            if bound.variant is not None and bound.variant not in eligible:
                yield entry.at("variant").unknown("variant", bound.variant, eligible)


def _overridden(recipe: Recipe, overrides: Overrides, place: YamlValue) -> Recipe:
    for name in overrides.roles.keys() - recipe.roles.keys():
        raise place.at("roles", name).unknown("role", name, recipe.roles)
    roles = dict(recipe.roles)
    for name in roles:
        for changes in overrides, overrides.roles.get(name, RoleChanges()):
            role = roles[name]
            # A role's `tiers` win over its flags, and would silently undo a change to those.
            inherited = {} if "kv_offload_config" in changes.flags else role.tiers
            roles[name] = replace(
                role,
                flags=role.flags | changes.flags,
                tiers=inherited | changes.tiers,
                switches=role.switches | changes.switches,
                env=role.env | changes.env,
            )
    model, secrets = overrides.model or recipe.model, recipe.secrets | overrides.secrets
    stated = asdict(overrides.router or RouterSection())
    router = replace(
        recipe.router, **{key: value for key, value in stated.items() if value not in (None, [])}
    )
    recipe = replace(recipe, model=model, router=router, secrets=secrets, roles=roles)
    if overrides.router and not recipe.routed and not overrides.router.kind:
        raise place.at("router").error("the recipe has one server, and so no router")
    check_recipe(recipe, place)
    return recipe
