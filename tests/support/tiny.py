"""Small datasets for tests. The pictures are smooth and all different, so that resizing and mix-ups both show."""

import io

import numpy as np
from PIL import Image

from loaderbench.datasets.image.record import NO_BOXES, NO_LABELS, SCHEMAS, Record
from loaderbench.datasets.prepared import write_prepared

CLASSES = ["ant", "bee", "cat", "dog", "eel"]


def picture(seed, width=32, height=32):
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def encode(image, format="jpeg"):
    buffer = io.BytesIO()
    image.save(buffer, format, quality=95)
    return buffer.getvalue()


def image_folder(root, count=23):
    for index in range(count):
        path = root / CLASSES[index % len(CLASSES)] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(index)))
    return root


def prepared(folder, task="classification", count=23):
    def record(id):
        if task == "classification":
            return Record(id, encode(picture(id)), "jpeg", 32, 32, id % len(CLASSES))
        width, height = 40 + id % 7 * 5, 40 + id % 5 * 9
        boxes = np.array([[2 + n, 3 + n, 20 + 4 * n, 30 + n] for n in range(id % 3)], np.float32).reshape(-1, 4)
        labels = (id + np.arange(len(boxes))) % len(CLASSES)
        return Record(id, encode(picture(id, width, height)), "jpeg", width, height, -1, boxes, labels)

    return write_prepared(folder, SCHEMAS[task], CLASSES, map(record, range(count)))


def records(data):
    """A prepared set of images, as its source gave them."""
    return [data.manifest.record(id, data.payload(id)) for id in range(len(data))]


def sample(work, id, image, label=-1, boxes=NO_BOXES, box_labels=NO_LABELS):
    return work.process({"id": id, "image": image, "label": label, "boxes": boxes, "box_labels": box_labels})
