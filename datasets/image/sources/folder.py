"""A user's own images, in a folder per class or labelled by a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from loaderbench.datasets.image.sources import images
from loaderbench.datasets.image.sources.source import FoundImages, Original, Stored
from loaderbench.datasets.location import Origin, StoreError
from loaderbench.datasets.sources.labels import LabelledSource, Located
from loaderbench.datasets.sources.source import Recipe
from loaderbench.datasets.sources.tree import Disk, Folder, Tree

EXPECTED = (
    "expected PATH/CLASS/image.jpg, PATH/train/CLASS/image.jpg, images straight in PATH, or a CSV or JSONL of them"
)


@dataclass(frozen=True, kw_only=True)
class ImageFolder(Stored, LabelledSource):
    name, noun, suffixes, expected = "folder", "image", images.SUFFIXES, EXPECTED

    def __post_init__(self) -> None:
        super().__post_init__()
        if Disk().is_file(self.path):
            self.require_table(self.path)

    def samples_in(self, tree: Tree) -> Callable[[Folder], Iterable[str]]:
        return partial(_images_in, tree, {})

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        top = self.folder(tree)
        located = self.locate(tree, split, top)
        key = located.key, self.settings, self.in_place and located.root
        return Recipe(key, lambda: self.contents(tree, _found(tree, located)), located.notes + _of_yolo(top))


def _found(tree: Tree, located: Located) -> FoundImages:
    files, classes, notes = located.read()
    originals = [
        Original(one.path, 0 if one.problem else tree.size(one.path), one.label, problem=one.problem) for one in files
    ]
    return FoundImages(Origin(located.root, "files"), classes, originals, notes)


def _images_in(tree: Tree, sniffed: dict[str, bool], folder: Folder) -> Iterator[str]:
    """In a bucket, reading a file's signature costs a request, so one file answers for all that share its suffix."""
    for name in folder.files:
        path, suffix = f"{folder.path}/{name}", name.rpartition(".")[2] if "." in name else ""
        is_image = name.lower().endswith(images.SUFFIXES) or sniffed.get(suffix)
        if is_image is None:
            is_image = _starts_like_an_image(tree, path)
            if tree.is_remote and (is_image or suffix):
                sniffed[suffix] = is_image
        if is_image:
            yield path


def _starts_like_an_image(tree: Tree, path: str) -> bool:
    try:
        with tree.open(path) as stream:
            return bool(images.SIGNATURE.match(stream.read(16)))
    except StoreError:
        raise
    except OSError:
        return False


def _of_yolo(top: Folder | None) -> list[str]:
    for folder in top.walk() if top else ():
        boxes = folder.folders.get("labels")
        if boxes and "images" in folder.folders and any(path.endswith(".txt") for path in boxes.paths()):
            return [f"{boxes.path} looks like YOLO's boxes, which only dataset=yolo reads."]
    return []
