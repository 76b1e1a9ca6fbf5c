"""Made-up images: the paper's noise, JPEGs that cost what photographs do, and scenes for detection."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.images import encode
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.sources.source import GeneratedSource

_PHOTO_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (333, 500))
_PHOTO_SHAPES = 12
_SCENE_SIDES = (160, 640)
_MOST_BOXES = 7


@dataclass(frozen=True, kw_only=True)
class Random(ImageSource, GeneratedSource):
    """The paper's RANDOM: JPEGs of noise, labelled by their index."""

    counts = {"train": 45_000, "val": 5_000}  # noqa: RUF012
    paper_classes = ("0", "13")
    default_side = 256

    @property
    def settings(self) -> int:
        return self.side

    def typical(self) -> tuple[int, float]:
        return 700 + int(0.6 * self.side**2), self.side

    def generate(self, id: int, rng: np.random.Generator) -> Record:
        image = Image.frombytes("RGB", (self.side, self.side), rng.bytes(3 * self.side**2))
        encoded = encode(image, "jpeg", quality=75)  # 40 kB at 256x256, as in the paper
        return Record(id, encoded, "jpeg", self.side, self.side, id % len(self.classes))


@dataclass(frozen=True, kw_only=True)
class RandomPhotos(ImageSource, GeneratedSource):
    """ImageNet's usual sizes, a natural spectrum, and edges."""

    counts = {"train": 6_000, "val": 600}  # noqa: RUF012
    paper_classes = ("0", "13")
    default_side = 224

    short_side: int | None = None  # for a further copy, made from the prepared one

    def typical(self) -> tuple[int, float]:
        return 100_000, self.side

    def generate(self, id: int, rng: np.random.Generator) -> Record:
        width, height = _PHOTO_SIZES[rng.integers(len(_PHOTO_SIZES))]
        scene = Image.fromarray(rng.integers(32, 224, (4, 4, 3), np.uint8)).resize((width, height))
        canvas = ImageDraw.Draw(scene)
        for centre in rng.random((_PHOTO_SHAPES, 2)) * (width, height):
            radii = rng.uniform(0.02, 0.2, 2) * (width, height)
            canvas.ellipse([*centre - radii, *centre + radii], tuple(rng.integers(32, 224, 3).tolist()))
        pixels = np.asarray(scene) + _texture(rng, width, height)[..., None]
        encoded = encode(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "jpeg", quality=95, subsampling=0)
        return Record(id, encoded, "jpeg", width, height, id % len(self.classes))


def _texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Noise of the same contrast at every scale, as in natural scenes. The contrast differs widely between images."""
    contrast, texture = rng.uniform(2, 16), np.zeros((1, 1), np.float32)
    for scale in (32, 16, 8, 4, 2, 1):
        texture = np.asarray(
            Image.fromarray(texture).resize((width // scale, height // scale), Image.Resampling.BILINEAR)
        )
        texture = texture + contrast * (2 * rng.random(texture.shape, np.float32) - 1)
    return texture


@dataclass(frozen=True, kw_only=True)
class RandomBoxes(ImageSource, GeneratedSource):
    """Coloured shapes on smooth backgrounds, in COCO's range of sizes."""

    task = "detection"
    classes = "person bicycle car bird cat dog bottle pizza chair couch book clock".split()  # noqa: SIM905
    counts = {"train": 5_000, "val": 500}  # noqa: RUF012
    paper_classes = ("pizza", "couch", "cat")
    default_side = 64

    def typical(self) -> tuple[int, float]:
        return 15_000, self.side

    def generate(self, id: int, rng: np.random.Generator) -> Record:
        width, height = rng.integers(*_SCENE_SIDES, size=2, endpoint=True).tolist()
        background = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        image = background.resize((width, height), Image.Resampling.BILINEAR)

        # By its id and not by chance, so that even a tiny set has an image without boxes.
        count = 0 if id % 10 == 3 else int(rng.integers(1, _MOST_BOXES, endpoint=True))
        labels = rng.integers(len(self.classes), size=count)
        sizes = np.floor(rng.uniform(0.1, 0.6, (count, 2)) * (width, height))
        corners = np.floor(rng.random((count, 2)) * ((width, height) - sizes))
        boxes = np.hstack([corners, corners + sizes]).astype(np.float32)

        canvas = ImageDraw.Draw(image)
        for label, (left, top, right, bottom) in zip(labels.tolist(), boxes.tolist(), strict=True):
            colour = ImageColor.getrgb(f"hsv({360 * label // len(self.classes)},70%,90%)")
            (canvas.ellipse if label % 2 else canvas.rectangle)((left, top, right - 1, bottom - 1), fill=colour)
        return Record(id, encode(image, "jpeg", quality=90), "jpeg", width, height, boxes=boxes, box_labels=labels)
