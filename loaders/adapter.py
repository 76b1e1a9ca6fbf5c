"""The contract between loaderbench and a data-loading library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from loaderbench.datasets.location import Location
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints, Schema, Work


@dataclass(frozen=True, eq=False)
class Package:
    distribution: str  # whose version is the row's `loader_version`
    modules: tuple[str, ...]  # imported before the clock starts
    requirements: tuple[str, ...] = ()  # `name==version`, for `loaderbench install`; none if it comes with loaderbench
    isolated: bool = False  # its pins clash with ours, so it gets an environment of its own
    environment: Mapping[str, str] = field(default_factory=dict)  # set before the first import
    calls_home: bool = False  # no switch stops it, so it is left no route but to the storage
    without_dependencies: tuple[str, ...] = ()  # further requirements, installed last and with `--no-deps`
    platforms: tuple[str, ...] = ()  # where a build exists, as `linux` or `linux-x86_64`; none means everywhere
    lacks: Callable[[], str | None] | None = None  # a sentence: what is missing to build it, and the command to get it
    build_environment: Callable[[Path], Mapping[str, str]] | None = None  # variables for pip, given a scratch folder


if TYPE_CHECKING:
    from loaderbench.datasets.image.manifest import ImageManifest
    from loaderbench.datasets.image.work import ImageWork


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """What a user's own loader or model is told. `batch_size` and `workers` are per rank."""

    batch_size: int
    workers: int
    rank: int = 0
    world_size: int = 1
    seed: int = 0  # the same on every rank
    shuffle: bool = True
    phase: str = "train"
    device: str = "cpu"
    knobs: Mapping[str, Any] = field(default_factory=dict)  # a library's, or those added with `+loader.NAME=`

    @property
    def pin_memory(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderSpec(Spec):
    """A `Spec`, and the data. It can be pickled.

    When loaderbench shards the samples itself (`sharding`, `rect`), it lists this rank's in `subset` and gives a
    `world_size` of 1.
    """

    location: Location  # of what `Adapter.write` wrote
    files: tuple[str, ...]  # its keys, sorted; empty for the plain files, whose keys the manifest has
    manifest: Manifest
    work: Work
    scratch: Path  # an empty folder for the library's caches, common to the host's ranks and gone after the trial
    classes: tuple[int, ...] | None = None  # keep the samples that have one of these, whole
    subset: Ints | None = None  # already filtered
    resumable: bool = False  # for training: the loader will be told where to start, and may be asked for its state

    def ids(self) -> Ints:
        """The samples of an epoch, before they are split over `world_size` ranks."""
        return self.manifest.select(self.classes) if self.subset is None else self.subset

    def of_images(self) -> "ImageSpec":
        """The same spec, for an adapter that supports only images and does the work with its own operators."""
        return cast(ImageSpec, self)


class ImageSpec(LoaderSpec):
    """What a type checker may assume of a spec for images."""

    manifest: "ImageManifest"
    work: "ImageWork"


Knobs = Mapping[str, Any]
Resume = Literal["exact", "lossy", "unsupported"]
PLAIN_FILES = "files"
SHARED_OPTIMISATIONS = ("normalize=device", "reduced_decode=true")  # `work.process` and `work.collate` see to these
OWN_OPERATORS = ("normalize=device", "decoder=native")  # the optimisations of a library that does all the work itself


@dataclass(frozen=True)
class Support:
    """What a library can do. The conformance suite checks each claim; anything else is `unsupported`."""

    filter: Literal["index", "query", "scan"] | None  # how it selects by class
    detection: bool = True
    ranks: bool = True
    local: bool = True
    remote: bool = True
    subsets: bool = True  # delivers just `spec.subset`
    ordered: bool = False  # without shuffling, its batches are consecutive runs of `spec.ids()`
    modalities: tuple[str, ...] | Literal["any"] = "any"  # name them only if it does not go by the schema alone
    resume: Resume = "unsupported"  # within an epoch, at its default knobs
    in_place: Literal["tars", "parquet"] | None = None  # a user's own that it reads; plain files need no declaring
    optimisations: tuple[
        str, ...
    ] = ()  # those that it honours, as they are typed; `modalities="any"` implies SHARED_OPTIMISATIONS

    def offers(self, optimisation: str) -> bool:
        return optimisation in self.optimisations or (self.modalities == "any" and optimisation in SHARED_OPTIMISATIONS)

    def carries(self, modality: str) -> bool:
        return self.modalities == "any" or modality in self.modalities

    def lacks(self, schema: Schema) -> str | None:
        """What of this data it does not carry."""
        if schema.task == "detection" and not self.detection:
            return "boxes"
        return None if self.carries(schema.modality) else f"{schema.modality} data"


class Adapter(ABC):
    """Writes a library's format and opens its loader. It times nothing and knows no dataset by name.

    The module must import without its library or torch: import those inside the methods.
    """

    package: ClassVar[Package]
    supports: ClassVar[Support]
    format: ClassVar[str] = PLAIN_FILES  # a name for what `write` writes; change it when the layout changes
    native_format: ClassVar[str | None] = None  # if `decoder=native` needs another; `write` then has the knob `native`
    format_knobs: ClassVar[tuple[str, ...]] = ()  # the knobs that `write` reads
    order_knobs: ClassVar[tuple[str, ...]] = ()  # further ones that change the order, and so what a checkpoint means
    positive_knobs: ClassVar[tuple[str, ...]] = ()  # those, beside `prefetch` and `shard_size`, that cannot be 0
    knobs: ClassVar[Knobs] = {}  # the defaults of an adapter from another package; ours are in conf/loader/

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        """Store the rows, their bytes unchanged, in an empty folder that will be moved and uploaded."""
        raise NotImplementedError(f"{type(self).__name__} names the format {self.format!r}, so it must define write()")

    @abstractmethod
    def open(self, spec: LoaderSpec) -> Iterable[Mapping[str, Any]]:
        """A loader whose every iteration is the next epoch: this rank's share, once, as `spec.work` describes.

        Filter and shard before decoding. Raise `Unsupported` rather than do less. A `close()` on the loader is called.
        If `spec.resumable`, so is `seek(epoch, batches, state)` before each iteration, which must then deliver that
        epoch without its first `batches`. `state` is None, or what the loader's `state_dict()` gave after those.
        """

    def resume(self, spec: LoaderSpec) -> Resume:
        """How it resumes within an epoch, where that depends on a knob. If `unsupported`, `batches` is always 0."""
        return self.supports.resume

    def check(self, knobs: Knobs) -> None:  # noqa: B027
        """Raise `UsageError` for a value that makes no sense. Types and signs have been checked."""

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        """The most decoded batches that can be ready or under way; warm-up outlasts them."""
        return workers * int(knobs.get("prefetch", 2))

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        """The samples that it holds read but not decoded. A steady window avoids their filling up and running out."""
        return 0

    def decoder(self, spec: LoaderSpec) -> str:
        """Who decodes: the shared decoder, unless the library has its own."""
        return spec.work.decoder

    def pixel_tolerance(self, spec: LoaderSpec) -> float:
        """The mean difference from the shared work that `verify` allows, in 255ths."""
        return 2.0

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        """The most samples an epoch that the library drops, and repeats, by design, to give ranks equal shares."""
        return 0, 0

    def caution(self, spec: LoaderSpec) -> str | None:
        """A warning for the row, where these knobs do not show the library at its best."""
        return None

    def snippet(self, spec: Spec) -> str:
        """A few lines of Python that make `loader` with these settings, on the user's own data, for `tune` to print."""
        return ""
