"""One configuration, frozen. Nothing below the command line sees Hydra's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from loaderbench.datasets.cache import digest

FEWEST_ROUNDS = 3  # of a race
BUCKETED_BATCHES = 16  # whose samples are sorted by length together
BUDGET_S = 27.0  # of a race and its long runs, for each configuration
FROM_STEP = "step"  # the source of a demand that follows from the model's step
PUBLISHED_DEMANDS = {
    "mlperf_resnet50_h100": (400 / 0.224, "MLPerf Storage's ResNet-50 on an H100, 400 images in 0.224 s"),
}


@dataclass(frozen=True)
class Demand:
    """The samples/s that one accelerator takes."""

    samples_per_s: float
    source: str = "given"  # or FROM_STEP, or a name in PUBLISHED_DEMANDS

    @classmethod
    def of(cls, key: float | str) -> "Demand":
        """From a checked value of the key `demand`."""
        return cls(PUBLISHED_DEMANDS[key][0], key) if isinstance(key, str) else cls(key)


@dataclass(frozen=True)
class Choice:
    """One option of a group, such as `model=emulated`, with the knobs that its YAML file owns."""

    name: str
    knobs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that shapes a measurement."""

    loader: Choice
    dataset: Choice
    model: Choice
    transform: Choice
    protocol: Choice
    storage: Choice
    network: Choice
    barrier: Choice = field(default_factory=lambda: Choice("bsp"))
    workers: int
    batch_size: int
    gpus: int
    ranks: int
    filter: str | tuple[str, ...]  # "none", "paper", or class names
    decoder: str
    normalize: str | None = None  # "device", or None for the host
    reduced_decode: bool | None = None
    device_prefetch: bool | None = None
    allocator: str | None = None  # "retain", or None for the C library's defaults
    phase: str
    sharding: str
    rect: bool
    bucketing: bool | None = None
    cache: str
    shuffle: bool
    seed: int

    def keys(self) -> dict[str, Any]:
        """Flat, under the names that the command line uses: `model`, `model.step_ms`, `workers`."""
        flat: dict[str, Any] = {}
        for name in (entry.name for entry in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Choice):
                flat |= {name: value.name} | {f"{name}.{knob}": setting for knob, setting in value.knobs.items()}
            else:
                flat[name] = list(value) if isinstance(value, tuple) else value
        return flat

    def with_keys(self, keys: Mapping[str, Any]) -> "Config":
        """With these flat keys changed. They are not checked, and none may name another option of a group."""
        changes: dict[str, Any] = {}
        for key, value in keys.items():
            name, _, knob = key.partition(".")
            own = changes.get(name, getattr(self, name))
            changes[name] = Choice(own.name, {**own.knobs, knob: value}) if knob else value
        return replace(self, **changes)

    def sharding_among(self, ranks: int) -> str | None:
        """How loaderbench shards the samples over ranks, or None where that is left to the library."""
        if ranks == 1 and not self.rect:
            return None
        if self.sharding == "auto":
            return "contiguous" if self.phase == "eval" else None
        return self.sharding

    @property
    def pool(self) -> int:
        """The batches that a library is asked for at once."""
        return BUCKETED_BATCHES if self.bucketing else 1

    @property
    def in_place(self) -> bool:
        return bool(self.dataset.knobs.get("in_place"))

    @property
    def split(self) -> str:
        return str(self.dataset.knobs.get("split") or ("train" if self.phase == "train" else "val"))

    @property
    def id(self) -> str:
        return digest({key: value for key, value in self.keys().items() if value is not None})[:12]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a sweep is run. None of it changes what a trial measures."""

    repeats: int | None  # None is `auto`: a race
    timeout_s: float
    max_trials: int
    out: Path | None
    data_dir: Path
    budget_s: float | None = None  # for the rounds and long runs
    confirm_s: float = 20.0
    slices: bool = True
    demand: float | str | None = None  # see `Demand.of`; None leaves it to the model's step
    then: str | None = None  # the preset that runs next, into the same folder

    def keys(self) -> dict[str, Any]:
        """Under the names that the command line uses."""
        flat = {key: getattr(self, name) for name, key in RUN_KEYS.items()}
        paths = {key: str(value) for key, value in flat.items() if isinstance(value, Path)}
        return flat | paths | {"repeats": self.repeats or "auto"}

    @property
    def fewest_rounds(self) -> int:
        return self.repeats or FEWEST_ROUNDS


RUN_KEYS = {entry.name: entry.name for entry in fields(RunOptions)} | {"confirm_s": "protocol.confirm_s"}
