"""A user's own images, in a folder per class or labelled by a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from loaderbench.datasets.image.sources import images
from loaderbench.datasets.image.sources.originals import Original
from loaderbench.datasets.image.sources.stored import Found, Stored
from loaderbench.datasets.location import Origin, StoreError
from loaderbench.datasets.sources import files, patterns
from loaderbench.datasets.sources import tree as trees
from loaderbench.datasets.sources.class_folders import ClassFolders, other_data
from loaderbench.datasets.sources.labels import Labelled, Labels, in_order
from loaderbench.datasets.sources.source import Recipe
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError

EXPECTED = "expected PATH/CLASS/image.jpg, PATH/train/CLASS/image.jpg, or images straight in PATH"


@dataclass(frozen=True, kw_only=True)
class Folder(Stored):
    name, expected = "folder", EXPECTED

    labels: str | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if files.is_file(self.path):
            raise UsageError(f"dataset.path {self.path} is not a folder: {EXPECTED}.{other_data([self.path])}")

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        top = self._top(tree)
        named, as_classes = self.split is not None, self.labels is not None
        layout = ClassFolders.of(tree, top, split, images.SUFFIXES, named=named, as_classes=as_classes)
        labels = Labels(layout, self.labels, self.label_column, images.SUFFIXES)
        tables = list(dict.fromkeys(path for name in layout.splits for path in labels.tables(name)))
        if not tables and layout.split is None:
            files.require_phase(split, self.path)
        if not tables and self.label_column:
            raise UsageError(f"dataset.label_column needs a table, and {self.path} has none: set dataset.labels.")
        by_table = [tree.for_path(path).state_of([path]) for path in tables], split, self.labels, self.label_column
        key = layout.state(), layout.classes, self.settings, tables and by_table, self.in_place and top.path
        notes = layout.found("image") + _of_yolo(top)
        return Recipe(key, lambda: self.contents(tree, _find(layout, labels, split)), notes)

    def _top(self, tree: Tree) -> trees.Folder:
        if top := tree.folder(self.path):
            return top
        if patterns.is_pattern(self.path) and (top := tree.folder(patterns.fixed_folder(self.path))):
            return patterns.narrowed(top, self.path, EXPECTED)
        is_file = tree.is_file(self.path)
        what = f"dataset.path {self.path} is not a folder" if is_file else f"There is nothing in {self.path}"
        raise UsageError(f"{what}: {EXPECTED}.{other_data([self.path] * is_file)}")


def _find(layout: ClassFolders, labels: Labels, split: str) -> Found:
    originals, classes, notes = layout.read(partial(_images, layout.tree, {}), "image", EXPECTED)
    origin, own = Origin(layout.top.path, "files"), list[str]()
    if not any(map(labels.tables, layout.splits)):
        return Found(origin, classes, originals, notes)
    in_classes = originals
    if layout.census.filled(layout.root):  # a table may label those beside the folders too
        originals = [*in_classes, *_images(layout.tree, {}, layout.root.path, layout.root.files, -1)]
    folders = [layout.classes[one.label] if layout.has_classes and one.label >= 0 else None for one in originals]
    if labelled := labels.read([one.name for one in originals], split, folders, own):
        by_table = sorted(labelled.classes) if labelled.classes & set(layout.classes) else in_order(labelled.classes)
        return Found(origin, by_table, _relabelled(originals, labelled, by_table), [*own, labelled.note])
    if layout.has_classes and len(wider := sorted(labels.classes_by_folder(split))) > len(classes):
        numbers = [wider.index(name) for name in layout.classes]
        in_classes, classes = [one._replace(label=numbers[one.label]) for one in in_classes], wider
    return Found(origin, classes, in_classes, own + notes)


def _relabelled(originals: list[Original], labelled: Labelled, classes: list[str]) -> list[Original]:
    numbers, found = {name: label for label, name in enumerate(classes)}, []
    for index, (first, *others) in sorted(labelled.labels.items()):
        problem = f"{labelled.table.path} labels it both {first} and {others[0]}" if others else ""
        found.append(originals[index]._replace(label=numbers[first], problem=problem))
    return found


def _images(tree: Tree, sniffed: dict[str, bool], folder: str, names: list[str], label: int) -> Iterator[Original]:
    """In a bucket each look costs a request, so one file answers for all that share its suffix."""
    for name in names:
        path, suffix = f"{folder}/{name}", name.rpartition(".")[2] if "." in name else ""
        is_image = name.lower().endswith(images.SUFFIXES) or sniffed.get(suffix)
        if is_image is None:
            is_image = _starts_like_an_image(tree, path)
            if tree.is_remote and (is_image or suffix):
                sniffed[suffix] = is_image
        if is_image:
            yield Original(path, tree.size(path), label)


def _starts_like_an_image(tree: Tree, path: str) -> bool:
    try:
        with tree.open(path) as stream:
            return bool(images.SIGNATURE.match(stream.read(16)))
    except StoreError:
        raise
    except OSError:
        return False


def _of_yolo(top: trees.Folder) -> list[str]:
    for folder in top.walk():
        boxes = folder.folders.get("labels")
        if boxes and "images" in folder.folders and any(path.endswith(".txt") for path in boxes.paths()):
            return [f"{boxes.path} looks like YOLO's boxes, which only dataset=yolo reads."]
    return []
