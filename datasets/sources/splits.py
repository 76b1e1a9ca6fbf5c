"""The one place that tells splits from names: those of folders, of files, and the values in a column."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from unicodedata import normalize

from loaderbench.datasets.sources.tables import column_name
from loaderbench.datasets.sources.tree import Folder
from loaderbench.errors import UsageError, unknown

log = logging.getLogger(__name__)

# The names that each phase looks for, best first.
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "eval", "dev", "test", "testing")}
SPLIT_COLUMNS = ("split", "partition", "subset", "set", "dataset", "usage", "isvalid")
_IS_VALID = {"true": "valid", "1": "valid", "false": "train", "0": "train"}  # fastai's column of splits
_HUB_FILE = re.compile(r"/([^/]+)-\d{5}-of-\d{5}[^/]*\.parquet$")
# Words that say nothing of a class, as in `train_images`, `data/part2` or `fold1`.
_FILLER = re.compile(
    r"(image|img|jpe?g|png|audio|wav|video|clip|file|data|set|split|part|fold|shard|chunk|batch|unknown|unlabell?ed|v|s)+"
)
_ANNOTATIONS = re.compile(r"(mask|label|annotation|depth|gt|seg\w*)s?")


# Single names


def words_in(name: str) -> list[str]:
    """In lower case, and apart even in `TrainImages` or `testset`."""
    apart = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub("(train|val|test)(set|data|images|list)(?![a-z])", r"\1 \2", apart))


def is_split(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_NAMES.values())


def split_in(name: str) -> str | None:
    """The word in a longer name that tells its split: `train` in `instances_train2017`."""
    return next(filter(is_split, words_in(name)), None)


def phase_in(name: str | None) -> str | None:
    """That word in one spelling: `train`, `val` or `test`."""
    word = split_in(name or "")
    return word and next((phase for phase in ("train", "test") if word.startswith(phase)), "val")


def is_generic(name: str) -> bool:
    """Whether a folder's name is too general to be that of a class."""
    words = words_in(name)
    return bool(words) and all(is_split(word) or (len(word) > 2 and _FILLER.fullmatch(word)) for word in words)


def is_no_class(name: str) -> bool:
    return is_generic(name) or bool(_ANNOTATIONS.fullmatch(name.lower()))


def _splits_among(names: Iterable[str]) -> set[str]:
    """`train`, `train_images`, or `seg_train` beside `seg_test`; but not `bullet_train` beside `test_tube`."""
    rests = {name: tuple(word for word in words_in(name) if not is_split(word)) for name in names if split_in(name)}
    words = defaultdict(set)
    for name, rest in rests.items():
        words[rest].add(split_in(name))
    return {name for name, rest in rests.items() if is_generic(name) or len(words[rest]) > 1}


# Choosing one


def choose_split(split: str, present: Collection[str]) -> str:
    """The name that this data has for a split. Data with a single split serves both phases."""
    if split in present:
        return split
    for word in SPLIT_NAMES.get(split, [split.lower()]):
        name, *others = [name for name in present if word in (split_in(name), name.lower())] or [""]
        if others:
            raise UsageError(f"Both {name} and {others[0]} may be the {split} split: set dataset.split to one of them.")
        if name:
            return name
    if split in SPLIT_NAMES and len(present) == 1:
        (only,) = present
        if split_in(only):
            log.warning("The data has no %s split, so its only one, %s, is used.", split, only)
        return only
    raise unknown("dataset.split", split, sorted(present))


def require_phase(split: str, path: object) -> None:
    """Data without splits serves both phases, but has no other split to offer."""
    if split not in SPLIT_NAMES:
        raise UsageError(f"{path} has no splits: leave out dataset.split={split}.")


# Columns


def split_of_cell(column: str, cell: object) -> str:
    """In one spelling, so that `TRAIN`, `Train.` and `training` are one split. Empty for an empty cell."""
    name = normalize("NFKC", "" if cell is None else str(cell)).strip(" .").lower()
    if column_name(column) == "isvalid":
        return _IS_VALID.get(name, "")
    return {"training": "train", "testing": "test"}.get(name, name)


def split_column(columns: Mapping[str, Collection[object]]) -> str | None:
    """The one that is headed like a column of splits, or else holds only their names."""
    for column, cells in columns.items():
        names, title = {split_of_cell(column, cell) for cell in set(cells)} - {""}, column_name(column)
        if title in SPLIT_COLUMNS and names and (title in SPLIT_COLUMNS[:2] or any(map(split_in, names))):
            return column
    for column, cells in columns.items():
        if len(own := set(cells) - {""}) > 1 and all(is_split(str(cell)) for cell in own):
            return column
    return None


def choose_values(split: str, present: Collection[str]) -> set[str]:
    """The values of a column that stand for a split: `val` and `valid` are one, but `dev` and `eval` may be two."""
    chosen, spellings = choose_split(split, present), {"val", "valid", "validation"}
    return spellings.intersection(present) if chosen in spellings else {chosen}


# Files


def group_files(root: str, paths: Sequence[str], are_samples: bool = False) -> dict[str, list[str]]:
    """Files by the split that their paths beneath `root` name, or under "" if they name none.

    Files that `are_samples` may have any word in their names, so there a split must be plain to see.
    """

    def beneath(folder: str) -> dict[str, list[str]]:
        parts = [path[len(folder) :].split("/") for path in paths]
        if are_samples:
            parts = [[*folders, name.rpartition(".")[0]] for *folders, name in parts]
            known = _splits_among({part for own in parts for part in own})
            parts = [[part if part in known else "" for part in own] for own in parts]
        groups = defaultdict(list)
        for path, (*folders, name) in zip(paths, parts, strict=True):
            hub = _HUB_FILE.search(path)  # its names are taken whole, or `train_clean` and `train_noisy` would be one
            groups[split_in("/".join(folders)) or (hub[1] if hub else split_in(name)) or ""].append(path)
        return dict(groups)

    # A folder above them all, such as `training_data/`, names no split if several lie beneath it.
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath would spoil s3://)
    groups = beneath(shared)
    return groups if shared == root or (len(groups) > 1 and "" not in groups) else beneath(root)


def choose_files(root: str, groups: Mapping[str, list[str]], split: str) -> tuple[list[str], list[str]]:
    """The files of a split among those of `group_files`, and a note on the others."""
    groups = dict(groups)
    if "" in groups and not any(phase_in(name) == "train" for name in groups):
        groups["train"] = groups.pop("")  # all that is not held out
    chosen = choose_split(split, [name for name in groups if name])
    own = groups.pop(chosen)
    others = f", and left out {counts_of(groups)}" if groups else ""
    return own, [f"Found the split {chosen} in {len(own):,} of the files in {root}{others}."]


def counts_of(groups: Mapping[str, Collection[object]]) -> str:
    return ", ".join(f"{len(own):,} of {name or 'no split'}" for name, own in groups.items())


def require_one_subset(root: str, paths: Iterable[str]) -> None:
    """The Hugging Face Hub keeps a dataset's subsets side by side, each with splits of its own."""
    subsets = set()
    for path in paths:
        parts = path[len(root) + 1 :].split("/")
        if (at := next((at for at, part in enumerate(parts) if split_in(part)), None)) is not None:
            subsets.add("/".join([root, *parts[:at]]))
    if len(subsets) > 1:
        first, second, *_ = sorted(subsets)
        raise UsageError(f"{first} and {second} may be different subsets: set dataset.path to one, or to a pattern.")


# Folders


class SampleCounts:
    """How many samples each folder holds, going by their suffixes."""

    def __init__(self, top: Folder, suffixes: tuple[str, ...]) -> None:
        self.own = {one: sum(name.lower().endswith(suffixes) for name in one.files) for one in top.walk()}
        self.has_suffixes = any(self.own.values())
        if not self.has_suffixes:  # images are also recognised by their content
            self.own = {one: len(one.files) for one in self.own}
        self._totals: dict[Folder, int] = {}

    def total(self, folder: Folder) -> int:
        if folder not in self._totals:
            self._totals[folder] = self.own.get(folder, 0) + sum(map(self.total, folder.folders.values()))
        return self._totals[folder]

    def filled(self, folder: Folder) -> dict[str, Folder]:
        """Its sub-folders that hold any samples."""
        return {name: inner for name, inner in folder.folders.items() if self.total(inner)}

    def unwrapped(self, folder: Folder, classes: Collection[str] = ()) -> Folder:
        """The folder beneath those that only wrap the classes or the samples, as archives leave them."""
        if len(filled := self.filled(folder)) == 1:
            ((name, only),) = filled.items()
            inner = self.unwrapped(only, classes)
            has_classes = len(self.filled(inner)) > 1 and not self.own[only]
            if name not in classes and (is_generic(name) or name == folder.name or has_classes):
                return inner
        return folder


def split_folders(folder: Folder, counts: SampleCounts, named: str | None, as_classes: bool) -> dict[str, Folder]:
    """The splits' folders by name, at any depth. An ambiguity is refused, unless a split is `named` or `as_classes`."""
    filled = counts.filled(folder)
    names = filled if _are_splits(filled) else _splits_among(filled)
    splits = {name: inner for name, inner in filled.items() if name in names}
    for name, inner in list(splits.items()):  # `train_val/` may hold `train/` and `val/`
        if _are_splits(own := counts.filled(inner)) and not own.keys() & (filled.keys() - {name}):
            del splits[name]
            splits |= own
    if len(filled) > 1 and len(set(map(split_in, splits))) == 1:  # beside `bus` and `car`, `train` is a class
        (name, first), *others = splits.items()
        if as_classes or (is_split(name) and not others and len(counts.filled(first)) < 2):
            splits = {}
        elif named not in filled:
            raise UsageError(
                f"{first.path} may be a split or a class: set dataset.split={name}, or dataset.labels=folders to take "
                f"each folder of {folder.path} as a class."
            )
    if splits:
        return splits | ({named: filled[named]} if named and named in filled else {})
    if len(filled) == 1:
        (only,) = filled.values()
        found = split_folders(only, counts, named, as_classes)
        return found if len(found) > 1 or not counts.own[only] else {}
    within = {name: split_folders(inner, counts, named, True) for name, inner in filled.items()}
    return _beneath_classes(folder, within, counts, as_classes) if any(len(own) > 1 for own in within.values()) else {}


def _are_splits(names: Collection[str]) -> bool:
    """Whether there are several, and all are splits. A plain one such as `test` settles it for `train_cleaned`."""
    phases = set(map(phase_in, names))
    return len(phases) > 1 and None not in phases and bool(_splits_among(names))


def _beneath_classes(
    folder: Folder, within: dict[str, dict[str, Folder]], counts: SampleCounts, as_classes: bool
) -> dict[str, Folder]:
    """Turns `CLASS/train/` into `train/CLASS/`. Datasets side by side, or images beside masks, look much the same."""
    is_clear = all(
        own and not (is_no_class(name) or any(map(counts.filled, own.values()))) for name, own in within.items()
    )
    if not (is_clear or as_classes):
        first = next(name for name, own in within.items() if len(own) > 1)
        raise UsageError(
            f"The folders of {folder.path} may be classes, or datasets with splits of their own: set dataset.path to "
            f"one of them, such as {folder.path}/{first}, or dataset.labels=folders to take each as a class."
        )
    splits: dict[str, Folder] = {}
    for name, own in within.items():
        for split, inner in own.items():
            splits.setdefault(split, Folder(folder.path)).folders[name] = inner
    return splits if all(within.values()) else {}
