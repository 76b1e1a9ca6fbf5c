"""All that the harness asks of a kind of data. `datasets/image/` is the full example.

Adapters see only rows, so a new modality changes none of them. It has a `Source` of the schema and rows, a `Work`, and
a `Modality` that is named in `MODALITIES`; tests/support/toy_modality.py is a whole one. A row's further ints become
columns of the manifest. With `Schema.suffixes` each payload is a file; without, all are ranges of payloads.bin.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loaderbench import user_code
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.schema import Row, Schema, Work
from loaderbench.datasets.sources.source import Forecast
from loaderbench.errors import Unsupported, UsageError

if TYPE_CHECKING:
    from loaderbench.datasets.audit import ContentAudit
    from loaderbench.datasets.objective import Objective
    from loaderbench.datasets.prepared import Prepared
    from loaderbench.settings import Config

MODALITIES = {
    "image": "loaderbench.datasets.image.modality:Images",
    "text": "loaderbench.datasets.text.modality:Text",
    "audio": "loaderbench.datasets.audio.modality:Audio",
    "video": "loaderbench.datasets.video.modality:Video",
}
ANY_DATA_MODELS = ("none", "emulated", "custom")
DECODER_MODULES = {"torchcodec": "torchcodec.decoders", "turbojpeg": "simplejpeg"}  # of the optional decoders


class Footprint(NamedTuple):
    """The memory that a processed sample takes, what to call such samples, and the key that makes them smaller."""

    nbytes: int
    samples: str
    key: str


class Lengths(NamedTuple):
    """The units that each sample brings to its batch, by id. Batches are padded to their longest, or to `padded_to`."""

    units: NDArray[Any]
    padded_to: float | None = None


@dataclass(frozen=True)
class Case:
    """A configuration that every adapter must get right, if it declares what that needs."""

    keys: Mapping[str, Any]
    command: str = "verify"
    may_decline: bool = False  # `Support` cannot express what it needs, so the adapter may raise `Unsupported`


class Modality(ABC):
    """Its sources give the schema. Its module must import without torch, since a sweep is planned without it."""

    unit: ClassVar[str]  # what its speed is counted in
    samples: ClassVar[str] = "samples"  # what to call them
    decoders: ClassVar[tuple[str, ...]] = ("pil",)  # the values of that key that it honours, its default first
    transforms: ClassVar[tuple[str, ...]] = ("paper",)  # likewise
    models: ClassVar[tuple[str, ...]] = ()  # those that its `objective` offers
    can_rect: ClassVar[bool] = False
    can_bucket: ClassVar[bool] = False  # its samples have a `length`
    remedies: ClassVar[tuple[tuple[str, ...], tuple[str, ...]]] = ((), ())  # for slow decoding, and slow transforms
    optimisations: ClassVar[tuple[str, ...]] = ()  # of the pipeline, as they are typed
    manifest: ClassVar[type[Manifest]] = Manifest

    @abstractmethod
    def work(self, config: "Config", manifest: Manifest) -> Work: ...

    @abstractmethod
    def audit(self) -> "type[ContentAudit]":
        """`ContentAudit` itself serves a work that has no random choices and allows no difference."""

    @abstractmethod
    def conformance_cases(self, part: str, folder: Path) -> list[Case]:
        """The cases for one of `conformance.PARTS`. Files that they need go in `folder`."""

    def lengths(self, config: "Config", manifest: Manifest) -> Lengths:
        """By default each sample is one unit."""
        return Lengths(np.broadcast_to(1, len(manifest)), 1)

    def num_classes(self, manifest: Manifest) -> int:
        """What a model is told."""
        return len(manifest.classes)

    def rows(
        self, schema: Schema, classes: Sequence[str], records: Iterable[Any], fingerprint: Callable[[bytes], None]
    ) -> Iterator[Row]:
        """A source's records as the rows to store, with their content fed to `fingerprint` on the way."""
        fingerprint(json.dumps([asdict(schema), list(classes)]).encode())
        for row in records:
            for field in schema.fields:
                if field.kind == "array" and row[field.name].dtype != field.dtype:  # a cast could wrap in silence
                    raise ValueError(f"Row {row['id']} has {field.name} as {row[field.name].dtype}, not {field.dtype}")
                stored = field.to_bytes(row[field.name])
                fingerprint(b"%d:%b" % (len(stored), stored))
            yield row

    def usable_decoders(self) -> list[str]:
        """The decoders that are installed on this machine."""
        return [name for name in self.decoders if not missing_package(name)]

    def summary(self, manifest: Manifest) -> str | None:
        """How much data there is, where the number of samples does not tell."""
        return None

    def check_choices(self, config: "Config") -> None:
        """Raise `UsageError` for a choice that is for other data, and would otherwise be ignored."""
        data, models = f"dataset={config.dataset.name}", (*ANY_DATA_MODELS, *self.models)
        choices = {
            "model": (config.model.name, models),
            "transform": (config.transform.name, self.transforms),
            "decoder": (config.decoder, self.decoders),
        }
        for key, (chosen, own) in choices.items():
            if chosen not in own:
                raise UsageError(f"{key}={chosen} does not apply to {data}: choose from {', '.join(own)}.")
        if (config.rect and not self.can_rect) or (config.bucketing and not self.can_bucket):
            raise UsageError(
                f"{'rect' if config.rect and not self.can_rect else 'bucketing'}=true does not apply to {data}."
            )

    def check(self, config: "Config", manifest: Manifest) -> None:
        """As `check_choices`, and also for mistakes that show only once the data is prepared."""
        self.check_choices(config)

    def require_optimisations(self, config: "Config", manifest: Manifest) -> None:  # noqa: B027
        """Raise `Unsupported` for one of its optimisations that would do nothing with this data or these other keys."""

    def pixel_optimisations(self, config: "Config", manifest: Manifest) -> list[dict[str, Any]]:
        """The keys of each way to gain speed at a price in fidelity. They are alternatives."""
        return []

    def stored_as(self, data: "Prepared", knobs: Mapping[str, Any], made_from: dict[str, Any]) -> "Prepared":
        """The data, or a further copy of it, where a dataset's knob asks for one."""
        return data

    def costs(self, config: "Config", data: Forecast) -> tuple[float, float]:
        """Roughly the seconds that one core takes to load a sample, and to train the model on it."""
        return 1e-3, 1e-2

    def footprint(self, config: "Config", manifest: Manifest | None) -> Footprint | None:
        """None where it is unknown. There is no manifest until the data is prepared."""
        return None

    def objective(self, schema: Schema) -> "Objective":
        raise Unsupported(f"There is no loss for {schema.task}: have model.factory return a step function.")


def missing_package(decoder: str) -> str | None:
    package = DECODER_MODULES.get(decoder, "").partition(".")[0]
    return package if package and not find_spec(package) else None


@cache
def find_modality(name: str) -> Modality:
    """One of ours, or a class that is named as a factory is."""
    modality: Modality = user_code.load(MODALITIES.get(name, name))()
    return modality
