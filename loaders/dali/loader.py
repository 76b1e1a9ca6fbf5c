"""DALI's file reader and its iterator for PyTorch, set up for exact epochs."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, newaxis, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.record import Boxes
from loaderbench.datasets.image.work import CUTOUT, IMAGENET_CENTRE, ImageWork
from loaderbench.datasets.schema import Batch, Ints
from loaderbench.loaders.adapter import ImageSpec
from loaderbench.loaders.shared.own_operators import resizes

Node = Any  # of a pipeline's graph
READER = "reader"


class DaliLoader:
    state_is_per_rank = True
    iterator: Any
    unfinished: bool
    next_epoch: int

    def __init__(self, spec: ImageSpec) -> None:
        self.spec, self.root = spec, spec.location.root
        self.labels = torch.from_numpy(np.array(spec.manifest.labels))
        self._build(0)

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        """A pipeline takes its checkpoint only as it is built."""
        if state:
            self._build(state["first_epoch"], b64decode(state["pipeline"]))
        elif self.unfinished or epoch != self.next_epoch:
            self._build(epoch)
        self.next_epoch = epoch + 1

    def state_dict(self) -> dict[str, Any]:
        (checkpoint,) = self.iterator.checkpoints()
        return {"first_epoch": self.first_epoch, "pipeline": b64encode(checkpoint).decode()}

    def __iter__(self) -> Iterator[Batch]:
        # DALI cannot skip ahead, and would pass off the rest of an abandoned epoch as the next one.
        while self.unfinished and self._next():
            pass
        self.unfinished = True
        while outputs := self._next():
            if len(outputs["id"]):  # a shard that is one sample short can end in a batch of padding alone
                yield self._batch(outputs)
        self.unfinished = False

    def close(self) -> None:
        self.iterator = None

    def _build(self, first_epoch: int, checkpoint: bytes | None = None) -> None:
        spec, self.unfinished = self.spec, False
        self.first_epoch = self.next_epoch = first_epoch
        ids, shard, shards = spec.ids(), spec.rank, spec.world_size
        if len(ids) < shards:  # which DALI refuses
            ids, shard, shards = ids[shard::shards], 0, 1
        self.iterator = _iterator(spec, ids, shard, shards, first_epoch, checkpoint) if len(ids) else None

    def _next(self) -> dict[str, torch.Tensor] | None:
        try:
            return None if self.iterator is None else next(self.iterator, [None])[0]
        except RuntimeError as error:
            raise RuntimeError(_in_one_line(error, self.root)) from error

    def _batch(self, outputs: dict[str, torch.Tensor]) -> Batch:
        ids = outputs["id"][:, 0].long()
        batch: Batch = {"id": ids, "image": outputs["image"]}
        if "boxes" not in outputs:
            return batch | {"label": self.labels[ids]}
        counts = outputs["count"].tolist()
        for name, padded in (("boxes", outputs["boxes"]), ("labels", outputs["labels"])):
            batch[name] = [rows[:count] for rows, count in zip(padded, counts, strict=True)]
        return batch


def _iterator(spec: ImageSpec, ids: Ints, shard: int, shards: int, first_epoch: int, checkpoint: bytes | None) -> Any:
    device = torch.device(spec.device)
    pipeline = Pipeline(
        batch_size=spec.batch_size,
        num_threads=max(spec.workers, 1),
        device_id=None if device.type == "cpu" else device.index or torch.cuda.current_device(),
        seed=int(np.random.default_rng([spec.seed, spec.rank, int(torch.randint(2**62, ()))]).integers(2**31)),
        prefetch_queue_depth=spec.knobs["prefetch"],
        enable_checkpointing=spec.resumable,
        checkpoint=checkpoint,
    )
    reading = {
        "name": READER,
        "file_root": spec.location.root,
        "shard_id": shard,
        "num_shards": shards,
        "pad_last_batch": True,  # the iterator cuts the padding off; without it, epochs run into each other
        "prefetch_queue_depth": spec.knobs["reader_prefetch"],
        "dont_use_mmap": not spec.knobs["mmap"],
    }
    if spec.shuffle:
        # The reader adds its own count of epochs to the seed in the same way.
        reading |= {"shuffle_after_epoch": True, "shuffle_after_epoch_seed": spec.seed + (first_epoch << 32)}
    else:
        reading |= {"stick_to_shard": True}
    with pipeline:
        encoded, id = fn.readers.file(files=list(map(spec.manifest.key, ids.tolist())), labels=ids.tolist(), **reading)
        if spec.work.task == "classification":
            outputs = {"image": _classification_graph(spec, encoded)}
        else:
            boxes, labels = _boxes_of(spec.manifest, id)
            image, boxes = _detection_graph(spec, encoded, boxes)
            # The iterator takes only tensors, so boxes and labels are padded to the batch's longest.
            outputs = {"image": image, "boxes": fn.pad(boxes), "labels": fn.pad(labels), "count": labels.shape()[0]}
        pipeline.set_outputs(id, *outputs.values())
    return DALIGenericIterator(
        pipeline,
        ["id", *outputs],
        reader_name=READER,
        last_batch_policy=LastBatchPolicy.PARTIAL,
        auto_reset=True,
        prepare_first_batch=False,  # or the first batches would be made while opening, outside a timed epoch
    )


def _boxes_of(manifest: ImageManifest, id: Any) -> tuple[Any, Any]:
    """Looked up once a batch. DALI's COCO reader would do this, but it delivers no image from S3."""

    def look_up(ids: list[Ints]) -> tuple[list[Boxes], list[Ints]]:
        found = [manifest.boxes_of(each.item()) for each in ids]
        return [boxes.copy() for boxes, _ in found], [labels.copy() for _, labels in found]

    boxes, labels = fn.python_function(id, function=look_up, num_outputs=2, batch_processing=True)
    return boxes, labels


def _in_one_line(error: RuntimeError, root: str) -> str:
    """The cause, without the many lines that DALI puts before and after it."""
    text = str(error).replace("Current pipeline object is no longer valid.", "")
    cause = " ".join(text.rpartition("encountered:")[2].partition("C++ context")[0].split()).strip(": ")
    failed = f"could not read an image from {root}" if "fn.readers.file`" in text else "failed"
    return f"DALI {failed}: {cause or 'it gives no reason.'}"


# The shared work as a graph of DALI's operators. Points and sizes are (x, y) vectors, one for each sample.


def _classification_graph(spec: ImageSpec, encoded: Node) -> Node:
    work = spec.work
    if not resizes(spec):
        image = fn.decoders.image(encoded, **_decoder_options(spec))
    elif work.transform == "imagenet" and work.augment:
        shapes = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}
        image = _resize(work, fn.decoders.image_random_crop(encoded, **shapes, **_decoder_options(spec)))
    else:
        image = _decode_part(spec, encoded, *_centre(work, _size_of(encoded)))
    image = _normalise(work, image, fn.random.coin_flip() if work.is_random else 0)
    if work.is_random and work.transform == "paper":
        places = np.array([max(0, side - CUTOUT + 1) for side in work.size], np.float32)
        corner = math.floor(fn.random.uniform(range=[0, 1], shape=[2]) * places)
        fill = work.blank.ravel().astype(float).tolist()
        image = fn.erase(image, anchor=corner, shape=[CUTOUT, CUTOUT], axis_names="HW", fill_value=fill)
    return image


def _detection_graph(spec: ImageSpec, encoded: Node, boxes: Node) -> tuple[Node, Node]:
    work = spec.work
    extent = _size_of(encoded)
    if work.is_random:
        start, extent = _box_safe(extent, boxes)
        image, boxes = _decode_part(spec, encoded, start, extent), boxes - fn.cat(start, start)
    else:
        image = _resize(work, fn.decoders.image(encoded, **_decoder_options(spec)))
    flip = fn.random.coin_flip() if work.is_random else 0
    boxes = fn.bb_flip(boxes / fn.cat(extent, extent), ltrb=True, horizontal=flip)
    return _normalise(work, image, flip), boxes * np.array([work.size.width, work.size.height] * 2, np.float32)


def _decoder_options(spec: ImageSpec) -> dict[str, Any]:
    return {
        "device": "cpu" if spec.device == "cpu" else "mixed",
        "output_type": types.RGB,
        "adjust_orientation": False,  # settled while preparing
        "jpeg_fancy_upsampling": True,  # what the CPU always does; without it a GPU would give other pixels
        "hw_decoder_load": spec.knobs["hw_decoder_load"],
    }


def _size_of(encoded: Node) -> Node:
    return fn.peek_image_shape(encoded, dtype=types.FLOAT, adjust_orientation=False)[1::-1]


def _centre(work: ImageWork, size: Node) -> tuple[Node, Node]:
    """`geometry.centre`, to the pixel: in doubles, and with ties rounded to even."""
    target = fn.cast(types.Constant(np.array(work.size[::-1], np.float32)), dtype=types.FLOAT64)
    ratios = size / target
    scale = (IMAGENET_CENTRE if work.transform == "imagenet" else 1.0) * math.min(ratios[0], ratios[1])
    extent = fn.cast(math.max((target * scale + 2.0**52) - 2.0**52, 1), dtype=types.FLOAT)
    return math.floor((size - extent) / 2), extent


def _box_safe(size: Node, boxes: Node) -> tuple[Node, Node]:
    """`geometry.box_safe`. An added box covers the middle of an image without boxes, and otherwise has no effect."""
    inset = 0.25 + 0.75 * (boxes.shape()[0] > 0)
    boxes = fn.cat(boxes, fn.cat(size * inset, size * (1 - inset))[newaxis])
    low, high = fn.reductions.min(boxes[:, :2], axes=0), fn.reductions.max(boxes[:, 2:], axes=0)
    draws = fn.random.uniform(range=[0, 1], shape=[2, 2])
    start = math.floor(low * draws[0])
    return start, math.max(math.min(math.ceil(high + (size - high) * draws[1]), size) - start, 1)


def _decode_part(spec: ImageSpec, encoded: Node, start: Node, extent: Node) -> Node:
    part = {"start": fn.cast(start, dtype=types.INT32), "shape": fn.cast(extent, dtype=types.INT32), "axis_names": "WH"}
    return _resize(spec.work, fn.decoders.image_slice(encoded, **part, **_decoder_options(spec)))


def _resize(work: ImageWork, image: Node) -> Node:
    return fn.resize(image, size=list(work.size), interp_type=types.INTERP_LINEAR, antialias=True)


def _normalise(work: ImageWork, image: Node, flip: Node) -> Node:
    if work.finishes_on_device:
        return fn.crop_mirror_normalize(image, mirror=flip, dtype=types.UINT8, output_layout="CHW")
    mean, std = ((255 * values).tolist() for values in work.mean_and_std)
    return fn.crop_mirror_normalize(image, mirror=flip, mean=mean, std=std, dtype=types.FLOAT, output_layout="CHW")
