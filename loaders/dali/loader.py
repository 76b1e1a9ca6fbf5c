"""DALI's file reader and its iterator for PyTorch, set up for exact epochs."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.record import Boxes
from loaderbench.datasets.schema import Batch, Ints
from loaderbench.loaders.adapter import ImageSpec
from loaderbench.loaders.dali import graph

READER = "reader"


class RankLoader:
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
            outputs = {"image": graph.classification(spec, encoded)}
        else:
            boxes, labels = _boxes_of(spec.manifest, id)
            image, boxes = graph.detection(spec, encoded, boxes)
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
    """DALI's message is long, and begins and ends with lines that say nothing."""
    text = str(error).replace("Current pipeline object is no longer valid.", "")
    cause = " ".join(text.rpartition("encountered:")[2].partition("C++ context")[0].split()).strip(": ")
    failed = f"could not read an image from {root}" if "fn.readers.file`" in text else "failed"
    return f"DALI {failed}: {cause or 'it gives no reason.'}"
