"""Experiments on the libraries that bring their own operators, for `apart` to run."""

import io
import resource
import tempfile
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import tiny
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.record import SCHEMAS, Record
from loaderbench.datasets.prepared import write_prepared
from loaderbench.loaders.registry import find_adapter
from specs import ids, written

TARGET = Size(24, 40)


def ramps():
    """Steep in both directions, so that a crop that is one pixel off shows. Some sides round from a half."""
    for id, (width, height) in enumerate([(60, 36), (20, 12), (33, 57), (100, 20), (47, 41), (40, 24), (52, 90)]):
        y, x = np.mgrid[:height, :width]
        pixels = np.dstack([abs(x * 12 % 480 - 240), abs(y * 12 % 480 - 240), np.full_like(x, 30 * id)])
        image = Image.fromarray(pixels.astype(np.uint8))
        yield Record(id, tiny.encode(image.convert("L") if id == 4 else image), "jpeg", width, height, id % 5)


def white_boxes():
    """Black images, white exactly within their box. Every fourth has none."""
    for id in range(23):
        image, box = Image.new("RGB", (80 + id, 70)), (4 + id, 30 - id, 40 + id, 60 - id)
        boxes = np.array([box] if id % 4 else [], np.float32).reshape(-1, 4)
        if len(boxes):
            image.paste("white", box)
        yield Record(id, tiny.encode(image), "jpeg", *image.size, -1, boxes, np.zeros(len(boxes), np.int64))


def spec_of(name, root, task="classification", records=None, knobs=None, **work):
    folder = Path(tempfile.mkdtemp(dir=root))
    data = write_prepared(folder, SCHEMAS[task], tiny.CLASSES, records) if records else tiny.prepared(folder, task)
    spec = written(name, root, data=data, jit_cache=True, **(knobs or {}))
    return replace(spec, work=replace(spec.work, **{"size": TARGET, "augment": False} | work))


def opened(name, spec):
    return closing(find_adapter(name).open(spec))


def worst_difference(name, root, transform):
    spec = spec_of(name, root, records=ramps(), transform=transform)
    data, std = list(ramps()), spec.work.mean_and_std[1][:, None, None]
    differences = []
    with opened(name, spec) as loader:
        for batch in loader:
            assert batch["image"].is_contiguous()
            for id, image in zip(batch["id"].tolist(), batch["image"], strict=True):
                expected = tiny.sample(spec.work, id, data[id].image)["image"]
                differences.append(float(((image - expected).abs().numpy() * std * 255).mean((1, 2)).max()))
    assert len(differences) == len(data)
    return max(differences)


def boxes_and_white_parts(name, root):
    """For each image with a box, over three epochs: its id, the box, and where the image is white."""
    found = []
    with opened(name, spec_of(name, root, "detection", white_boxes(), augment=True)) as loader:
        for batch in (batch for _ in range(3) for batch in loader):
            for id, image, boxes in zip(batch["id"].tolist(), batch["image"], batch["boxes"], strict=True):
                assert boxes.shape == (int(id % 4 > 0), 4)
                if len(boxes):
                    y, x = np.nonzero(image[0].numpy() > 0)
                    found.append((id, boxes[0].tolist(), [x.min(), y.min(), x.max() + 1, y.max() + 1]))
    return found


def epochs_after_a_broken_one(name, root, knobs=None):
    with opened(name, spec_of(name, root, "detection", knobs=knobs)) as loader:
        next(iter(loader))
        return ids(loader), ids(loader)


def shares(name, root, count, ranks):
    """The batches of each rank, over two epochs."""
    spec = replace(spec_of(name, root, "detection"), subset=np.arange(count), world_size=ranks)
    epochs = [[], []]
    for rank in range(ranks):
        with opened(name, replace(spec, rank=rank)) as loader:
            for epoch in epochs:
                epoch += [batch["id"].tolist() for batch in loader]
    return epochs


def ffcv_with_a_failing_step(root):
    with opened("ffcv", spec_of("ffcv", root, "detection")) as loader:
        loader.decoder.box_addresses = ()
        ids(loader)


def ffcv_threads(root):
    """With more workers than cores: torch's thread count after an epoch, and the threads left by one broken off."""
    import torch

    spec = replace(spec_of("ffcv", root, "detection"), workers=10_000, batch_size=1)
    torch.set_num_threads(101)
    before = set(threading.enumerate())
    with opened("ffcv", spec) as loader:
        assert sorted(ids(loader)) == list(range(23))
        next(iter(loader))
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    return count, len(set(threading.enumerate()) - before)


def ffcv_opencv_threads(root):
    from ffcv.libffcv import lib

    with opened("ffcv", spec_of("ffcv", root, "detection")):
        return lib["_ZN2cv13getNumThreadsEv"]()


def ffcv_stored_images(root):
    spec = spec_of("ffcv", root, records=ramps())
    stored = spec.location.read("data.beton")
    return [record.image in stored for record in ramps()]


def ffcv_on_another_device(root):
    """torch's meta device stands in for a GPU: nothing can be copied back from it."""
    with opened("ffcv", replace(spec_of("ffcv", root, "detection"), device="meta")) as loader:
        images = [batch["image"] for batch in loader]
    return {(image.device.type, tuple(image.shape[1:]), image.is_contiguous()) for image in images}


def ffcv_with_one_png(root, task, count):
    """`difference` is that of the PNG's pixels from the shared work's."""
    from loaderbench.loaders.ffcv import loader as steps

    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*TARGET, 3), dtype=np.uint8))
    picture.save(png := io.BytesIO(), "png")
    images = [(tiny.encode(picture), "jpeg")] * count
    images[7] = png.getvalue(), "png"
    records = [Record(id, *image, *picture.size, 0) for id, image in enumerate(images)]
    spec = replace(spec_of("ffcv", root, task, records, transform="none"), batch_size=50)
    with (
        patch.object(steps, "with_pillow", wraps=steps.with_pillow) as pillow,
        opened("ffcv", spec) as loader,
    ):
        (image,) = (batch["image"][batch["id"] == 7] for batch in loader if 7 in batch["id"])
    return {
        "decoded_by": find_adapter("ffcv").decoder(spec),
        "by_pillow": pillow.call_count,
        "is_compiled": not isinstance(loader.decoder, steps.DecodeBySample),
        "difference": float((image - tiny.sample(spec.work, 7, png.getvalue())["image"]).abs().max()),
    }


def ffcv_write_without_room(root):
    data, limits = tiny.prepared(root), resource.getrlimit(resource.RLIMIT_FSIZE)
    adapter = find_adapter("ffcv")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            adapter.write(data, root, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def dali_with_a_missing_file(root):
    spec = spec_of("dali", root)
    Path(spec.location.url(spec.manifest.key(17))).unlink()
    with opened("dali", spec) as loader:
        ids(loader)
