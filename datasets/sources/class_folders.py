"""Files in a folder for each class, perhaps beneath a folder for each split."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from loaderbench.datasets.sources import splits
from loaderbench.datasets.sources.source import Segment, hint_for
from loaderbench.datasets.sources.splits import SampleCounts
from loaderbench.datasets.sources.tree import Folder
from loaderbench.errors import UsageError
from loaderbench.formatting import listed


class LabelledFile(NamedTuple):
    path: str  # or, for a row of a table that names no file, its place there
    label: int = 0
    problem: str = ""  # why it is bad, where that is known without opening it
    segment: Segment | None = None


class LabelledFiles(NamedTuple):
    files: list[LabelledFile]
    classes: list[str]
    notes: list[str]


@dataclass(frozen=True)
class ClassFolders:
    top: Folder
    split: str | None  # the chosen one's name in the data; None if no folders are splits
    splits: dict[str | None, Folder]  # the folder that holds each one's classes, or its samples if it has no classes
    classes: list[str]
    counts: SampleCounts

    @classmethod
    def of(
        cls, top: Folder, split: str, suffixes: tuple[str, ...], *, named: bool = False, as_classes: bool
    ) -> "ClassFolders":
        """`named` says that the user chose the split, and `as_classes` that ambiguous folders are classes."""
        counts = SampleCounts(top, suffixes)
        found = splits.split_folders(top, counts, split if named else None, as_classes)
        chosen = splits.choose_split(split, found) if found else None
        # A split with a single class looks like a wrapper, unless another split has that class.
        known = {name for one in found.values() if len(filled := counts.filled(one)) > 1 for name in filled}
        roots: dict[str | None, Folder] = {name: counts.unwrapped(one, known) for name, one in found.items()}
        roots = roots or {None: counts.unwrapped(top)}
        # Both phases number the classes alike, even if one of them lacks a class.
        others = (one for name, one in roots.items() if splits.phase_in(name) != "test" and counts.filled(one))
        classes = sorted({name for one in (roots[chosen], *others) for name in one.folders})
        return cls(top, chosen, roots, classes, counts)

    @property
    def root(self) -> Folder:
        return self.splits[self.split]

    @cached_property
    def has_classes(self) -> bool:
        """Whether the samples lie in several folders whose names could be classes."""
        filled = self.counts.filled(self.root)
        return len(filled) > 1 and not all(map(splits.is_generic, filled))

    def down_to(self, split: str | None) -> list[Folder]:
        """The folders from `top` down to a split's root."""
        return [one for one in self.top.walk() if f"{self.splits[split].path}/".startswith(f"{one.path}/")]

    def summary(self, noun: str) -> list[str]:
        """A note on what is read and what is not, unless all of `top` is read. `noun` is what to call a sample."""
        if self.root is self.top or not self.counts.has_suffixes:
            return []
        counts = {name: self.counts.total(one) for name, one in self.splits.items()}
        rest = self.counts.total(self.top) - sum(counts.values())
        own = counts.pop(self.split)
        left_out = [f"{count:,} of {name}" for name, count in counts.items()] + [f"{rest:,} elsewhere"] * bool(rest)
        which = f" of the split {self.split}" if self.split else ""
        others = f", and left out {', '.join(left_out)}" if left_out else ""
        return [f"Found the {own:,} {noun}s{which} in {self.root.path}{others}."]

    def read(self, samples_in: Callable[[Folder], Iterable[str]], noun: str, expected: str) -> LabelledFiles:
        """The chosen split's files, labelled by their folders. `samples_in` gives the paths directly in a folder."""
        root, classes, labels = self.root, self.classes, {name: label for label, name in enumerate(self.classes)}
        loose = [LabelledFile(path) for path in samples_in(root)]
        found = [
            LabelledFile(path, labels[name])
            for name, own in root.folders.items()
            for folder in own.walk()
            for path in samples_in(folder)
        ]
        if not found and not loose:
            raise UsageError(f"There is no {noun} in {root.path}: {expected}.{hint_for(self.top.paths())}")

        notes = []
        if not found:
            found, classes = loose, [root.name]
            notes.append(f"The {noun}s in {root.path} are in no class's folder, so they are read as one class.")
        elif loose:
            notes.append(f"Left out {len(loose):,} of the {noun}s in {root.path}, which are in no class's folder.")
        used = {file.label for file in found}
        if len(classes) == 1 and any(map(self.counts.filled, root.folders.values())):
            notes.append(f"The {noun}s in {root.path} are one class, {classes[0]}, with all its sub-folders.")
        if found is not loose and self.split is None and (ambiguous := list(filter(splits.is_split, classes))):
            notes.append(f"No other folder of {root.path} is named like a split, so {ambiguous[0]} is read as a class.")
        elif len(used) > 1 and all(map(splits.is_no_class, names := [classes[label] for label in sorted(used)])):
            notes.append(f"{listed(names, 10)} in {root.path} do not sound like classes, but are read as such.")
        classes = [os.fsencode(name).decode(errors="backslashreplace") for name in classes]
        if empty := [name for label, name in enumerate(classes) if label not in used]:
            notes.append(f"Empty classes in {root.path}, which keep their labels: {listed(empty, 10)}.")
        return LabelledFiles(found, classes, notes)
