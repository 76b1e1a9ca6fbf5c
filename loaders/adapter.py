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

if TYPE_CHECKING:
    from loaderbench.datasets.image.manifest import ImageManifest
    from loaderbench.datasets.image.work import ImageWork

Knobs = Mapping[str, Any]  # a loader's own keys, without `loader.`
Keys = Mapping[str, Any]  # a whole configuration, named as on the command line: `workers`, `loader.prefetch`
Resume = Literal["exact", "lossy", "unsupported"]

PLAIN_FILES = "files"  # the format of a library that reads the prepared files as they are
SHARED_OPTIMISATIONS = ("normalize=device", "reduced_decode=true")  # done by `work.process` and `work.collate`
OWN_OPERATORS = ("normalize=device", "decoder=native")  # the optimisations of a library that does all the work itself


@dataclass(frozen=True, eq=False)
class Package:
    """How a library is installed, imported and kept off the network.

    Attributes:
        distribution: The name that pip knows it by. Its version is the row's `loader_version`.
        modules: What is imported before the clock starts.
        requirements: `name==version` for `loaderbench install`. Empty if it comes with loaderbench.
        isolated: Whether its pins clash with ours, so that it needs an environment of its own.
        environment: Variables that are set before the first import.
        calls_home: Whether it reports to its makers with no switch to stop it. Trials then reach only the storage.
        without_dependencies: Further requirements, installed last and with `--no-deps`.
        platforms: Where a build exists, as `linux` or `linux-x86_64`. Empty means everywhere.
        lacks: Returns a sentence on what is missing to build it and how to get that, or None.
        build_environment: Returns variables for pip, given a scratch folder.
    """

    distribution: str
    modules: tuple[str, ...]
    requirements: tuple[str, ...] = ()
    isolated: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    calls_home: bool = False
    without_dependencies: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()
    lacks: Callable[[], str | None] | None = None
    build_environment: Callable[[Path], Mapping[str, str]] | None = None


@dataclass(frozen=True)
class Support:
    """What a library can do. The conformance suite checks each claim, and a trial that needs more is `unsupported`.

    Attributes:
        filter: How it selects by class: by `index`, by a `query` of its own, by a `scan` of all rows, or None.
        detection: Whether it carries boxes.
        ranks: Whether it shards the data over several ranks.
        local: Whether it reads from a disk.
        remote: Whether it reads from S3.
        subsets: Whether it can deliver just `spec.subset`.
        ordered: Whether its unshuffled batches are consecutive runs of `spec.ids()`.
        modalities: Those that it carries. An adapter that goes by the schema alone carries `any`.
        resume: How it resumes within an epoch, at its default knobs.
        in_place: The layout of a user's own data that it reads without a copy. Plain files need no declaring.
        optimisations: Those that it honours, as they are typed. `modalities="any"` implies `normalize=device` and
            `reduced_decode=true`.
        caches_downloads: Whether it keeps what it fetched from S3, so that later epochs fetch less than the first.
    """

    filter: Literal["index", "query", "scan"] | None
    detection: bool = True
    ranks: bool = True
    local: bool = True
    remote: bool = True
    subsets: bool = True
    ordered: bool = False
    modalities: tuple[str, ...] | Literal["any"] = "any"
    resume: Resume = "unsupported"
    in_place: Literal["tars", "parquet"] | None = None
    optimisations: tuple[str, ...] = ()
    caches_downloads: bool = False

    def offers(self, optimisation: str) -> bool:
        return optimisation in self.optimisations or (self.modalities == "any" and optimisation in SHARED_OPTIMISATIONS)

    def carries(self, modality: str) -> bool:
        return self.modalities == "any" or modality in self.modalities

    def lacks(self, schema: Schema) -> str | None:
        """The part of this data that it does not carry, in words."""
        if schema.task == "detection" and not self.detection:
            return "boxes"
        return None if self.carries(schema.modality) else f"{schema.modality} data"


@dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """What a user's own loader or model is told.

    Attributes:
        batch_size: The samples in a batch of one rank.
        workers: The processes or threads that load for one rank.
        rank: This process's number, from 0.
        world_size: The number of ranks.
        seed: The same on every rank.
        shuffle: Whether each epoch has a new random order.
        phase: `train` or `eval`.
        device: Where the step runs, such as `cpu` or `cuda:0`.
        knobs: The library's knobs, or those that were added with `+loader.NAME=`.
    """

    batch_size: int
    workers: int
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    shuffle: bool = True
    phase: str = "train"
    device: str = "cpu"
    knobs: Knobs = field(default_factory=dict)

    @property
    def pin_memory(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderSpec(Spec):
    """What an adapter is told: a `Spec`, and the data. It can be pickled.

    Attributes:
        location: Where the files that `Adapter.write` wrote are now.
        files: Their keys, sorted. Empty for the prepared files, whose keys the manifest has.
        manifest: All about the rows but their payloads.
        work: The decoding, transforms and collation that every library applies.
        scratch: An empty folder for the library's caches, shared by the host's ranks and removed after the trial.
        classes: If given, only samples that have one of these classes are kept, with all their labels and boxes.
        subset: If given, the only ids to deliver, already filtered. When loaderbench shards the samples itself
            (`sharding`, `rect`), it lists this rank's here and gives a `world_size` of 1.
        resumable: Whether it is for training, where the loader is told where to start and may be asked for its state.
    """

    location: Location
    files: tuple[str, ...]
    manifest: Manifest
    work: Work
    scratch: Path
    classes: tuple[int, ...] | None = None
    subset: Ints | None = None
    resumable: bool = False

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


class Adapter(ABC):
    """Writes a library's format and opens its loader. It times nothing and knows no dataset by name.

    The module must import without its library or torch: import those inside the methods.

    Attributes:
        package: How the library is installed and imported.
        supports: What it can do.
        format: A name for what `write` writes. Change it when the layout changes, so that old copies are not read.
        format_knobs: The knobs that `write` reads. Each set of their values gets its own copy.
        positive_knobs: The knobs that cannot be 0, beside `prefetch` and `shard_size`.
        knobs: The defaults of an adapter from another package. Those of ours are in conf/loader/.
    """

    package: ClassVar[Package]
    supports: ClassVar[Support]
    format: ClassVar[str] = PLAIN_FILES
    format_knobs: ClassVar[tuple[str, ...]] = ()
    positive_knobs: ClassVar[tuple[str, ...]] = ()
    knobs: ClassVar[Knobs] = {}

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        """Store the rows in the library's format, with their bytes unchanged.

        Args:
            data: The rows.
            folder: An empty folder, which will be moved and uploaded.
            knobs: The loader's knobs, and what `layout` returned.
        """
        raise NotImplementedError(f"{type(self).__name__} names the format {self.format!r}, so it must define write()")

    @abstractmethod
    def open(self, spec: LoaderSpec) -> Iterable[Mapping[str, Any]]:
        """A loader whose every iteration is the next epoch: this rank's share, once, as `spec.work` describes.

        Filter and shard before decoding. Raise `Unsupported` rather than do less. A `close()` on the loader is called.
        If `spec.resumable`, so is `seek(epoch, batches, state)` before each iteration, which must then deliver that
        epoch without its first `batches`. `state` is None, or what the loader's `state_dict()` gave after those.

        Args:
            spec: The settings and the data.
        """

    def normalise(self, keys: Keys) -> Keys:
        """New values for keys that depend on others: the mode that the library's guide recommends, where they are null.

        Args:
            keys: The configuration as it was asked for. `decoder` is None unless the user chose one.
        """
        return {}

    def check(self, knobs: Knobs) -> None:  # noqa: B027
        """Raise `UsageError` for a value that makes no sense.

        Args:
            knobs: The loader's knobs, whose types and signs have been checked.
        """

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        """Further knobs for `write`, such as a number of shards. Each set of their values gets its own copy.

        Args:
            keys: The configuration.
            nbytes: The size of all payloads together.
        """
        return {}

    def stored_order(self, spec: LoaderSpec) -> Ints:
        """`spec.ids()` in the order in which they lie in the library's files."""
        return spec.ids()

    def resume(self, spec: LoaderSpec) -> Resume:
        """How it resumes within an epoch, where that depends on a knob. If `unsupported`, `batches` is always 0."""
        return self.supports.resume

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        """The most decoded batches that can be ready or under way. The warm-up outlasts them.

        Args:
            workers: Those of one rank.
            batch_size: That of one rank.
            knobs: The loader's knobs.
        """
        return workers * int(knobs.get("prefetch", 2))

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        """The samples that it holds read but not decoded. A steady window avoids their filling up and running out.

        Args:
            workers: Those of one rank.
            knobs: The loader's knobs.
        """
        return 0

    def decoder(self, spec: LoaderSpec) -> str:
        """The row's `decoded_by`: the shared decoder, unless the library uses its own."""
        return spec.work.decoder

    def pixel_tolerance(self, spec: LoaderSpec) -> float:
        """The mean difference from the shared work that `verify` allows, in 255ths."""
        return 2.0

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        """The most samples an epoch that the library drops, and repeats, by design, to give ranks equal shares."""
        return 0, 0

    def snippet(self, spec: Spec) -> str:
        """Lines of Python that make `loader` from a map-style `dataset`. `tune` prints them, for plain files only."""
        return ""
