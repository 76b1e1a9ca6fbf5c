"""JPEGs that cost what photographs do: ImageNet's usual sizes, a natural spectrum, and edges."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.drawn import DrawnImages
from loaderbench.datasets.image.sources.images import encode
from loaderbench.datasets.sources.generated import CLASSES

COUNTS = {"train": 6_000, "val": 600}
SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (333, 500))
QUALITY = 95
SHAPES = 12


@dataclass(frozen=True, kw_only=True)
class RandomPhotos(DrawnImages):
    class_names = CLASSES
    counts = COUNTS
    typical_bytes = 100_000
    paper_classes = ("0", "13")
    default_side = 224

    short_side: int | None = None  # for a further copy, made from the prepared one

    def draw(self, id: int, rng: np.random.Generator) -> Record:
        width, height = SIZES[rng.integers(len(SIZES))]
        scene = Image.fromarray(rng.integers(32, 224, (4, 4, 3), np.uint8)).resize((width, height))
        canvas = ImageDraw.Draw(scene)
        for centre in rng.random((SHAPES, 2)) * (width, height):
            radii = rng.uniform(0.02, 0.2, 2) * (width, height)
            canvas.ellipse([*centre - radii, *centre + radii], tuple(rng.integers(32, 224, 3).tolist()))
        pixels = np.asarray(scene) + _texture(rng, width, height)[..., None]
        encoded = encode(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "jpeg", quality=QUALITY, subsampling=0)
        return Record(id, encoded, "jpeg", width, height, id % len(CLASSES))


def _texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Noise of the same contrast at every scale, as in natural scenes. Some pictures have far more of it."""
    contrast, texture = rng.uniform(2, 16), np.zeros((1, 1), np.float32)
    for scale in (32, 16, 8, 4, 2, 1):
        texture = np.asarray(
            Image.fromarray(texture).resize((width // scale, height // scale), Image.Resampling.BILINEAR)
        )
        texture = texture + contrast * (2 * rng.random(texture.shape, np.float32) - 1)
    return texture
