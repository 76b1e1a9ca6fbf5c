"""A detection set that needs no download: coloured shapes on smooth backgrounds, in COCO's range of sizes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.drawn import DrawnImages
from loaderbench.datasets.image.sources.images import encode

CLASSES = ["person", "bicycle", "car", "bird", "cat", "dog", "bottle", "pizza", "chair", "couch", "book", "clock"]
COUNTS = {"train": 5_000, "val": 500}
SIDES = (160, 640)
MOST_BOXES = 7


@dataclass(frozen=True, kw_only=True)
class RandomBoxes(DrawnImages):
    task = "detection"
    class_names = CLASSES
    counts = COUNTS
    typical_bytes = 15_000
    paper_classes = ("pizza", "couch", "cat")
    default_side = 64

    def draw(self, id: int, rng: np.random.Generator) -> Record:
        width, height = rng.integers(*SIDES, size=2, endpoint=True).tolist()
        background = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        image = background.resize((width, height), Image.Resampling.BILINEAR)

        # Even a tiny set has an empty one.
        count = 0 if id % 10 == 3 else int(rng.integers(1, MOST_BOXES, endpoint=True))
        labels = rng.integers(len(CLASSES), size=count)
        sizes = np.floor(rng.uniform(0.1, 0.6, (count, 2)) * (width, height))
        corners = np.floor(rng.random((count, 2)) * ((width, height) - sizes))
        boxes = np.hstack([corners, corners + sizes]).astype(np.float32)

        canvas = ImageDraw.Draw(image)
        for label, (left, top, right, bottom) in zip(labels.tolist(), boxes.tolist(), strict=True):
            colour = ImageColor.getrgb(f"hsv({360 * label // len(CLASSES)},70%,90%)")
            (canvas.ellipse if label % 2 else canvas.rectangle)((left, top, right - 1, bottom - 1), fill=colour)
        return Record(id, encode(image, "jpeg", quality=90), "jpeg", width, height, boxes=boxes, box_labels=labels)
