"""DALI's readers and its iterator for PyTorch, set up for exact epochs."""

import json
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from loaderbench.datasets.record import Ints
from loaderbench.datasets.work import Batch
from loaderbench.loaders.parts import dali_graph
from loaderbench.loaders.spec import LoaderSpec

READER = "reader"


class RankLoader:
    def __init__(self, spec: LoaderSpec) -> None:
        self.labels = torch.from_numpy(np.array(spec.manifest.labels))
        self.unfinished = False
        ids, shard, shards = spec.ids(), spec.rank, spec.world_size
        if len(ids) < shards:  # which DALI refuses
            ids, shard, shards = ids[shard::shards], 0, 1
        self.iterator = _iterator(spec, ids, shard, shards) if len(ids) else None

    def __iter__(self) -> Iterator[Batch]:
        if self.iterator is None:
            return
        # DALI cannot skip ahead, and would pass off the rest of an abandoned epoch as the next one.
        while self.unfinished and next(self.iterator, None):
            pass
        self.unfinished = True
        while outputs := next(self.iterator, None):
            if len(outputs[0]["id"]):  # a shard that is one sample short can end in a batch of padding alone
                yield self._batch(outputs[0])
        self.unfinished = False

    def close(self) -> None:
        self.iterator = None

    def _batch(self, outputs: dict[str, torch.Tensor]) -> Batch:
        ids = outputs["id"][:, 0].long()
        batch: Batch = {"id": ids, "image": outputs["image"]}
        if "boxes" not in outputs:
            return batch | {"label": self.labels[ids]}
        counts = outputs["count"].tolist()
        for name, padded in (("boxes", outputs["boxes"]), ("labels", outputs["labels"].long())):
            batch[name] = [rows[:count] for rows, count in zip(padded, counts, strict=True)]
        return batch


def _iterator(spec: LoaderSpec, ids: Ints, shard: int, shards: int) -> Any:
    device = torch.device(spec.device)
    pipeline = Pipeline(
        batch_size=spec.batch_size,
        num_threads=max(spec.workers, 1),
        device_id=None if device.type == "cpu" else device.index or torch.cuda.current_device(),
        seed=int(np.random.default_rng([spec.seed, spec.rank, int(torch.randint(2**62, ()))]).integers(2**31)),
        prefetch_queue_depth=spec.knobs["prefetch"],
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
        reading |= {"shuffle_after_epoch": True, "shuffle_after_epoch_seed": spec.seed}
    else:
        reading |= {"stick_to_shard": True}
    keys = [spec.manifest.key(id) for id in ids.tolist()]
    with tempfile.NamedTemporaryFile("w", dir=spec.scratch, suffix=".json") as annotations:
        with pipeline:
            if spec.work.task == "classification":
                encoded, id = fn.readers.file(files=keys, labels=ids.tolist(), **reading)
                outputs = {"id": id, "image": dali_graph.classification(spec, encoded)}
            else:
                annotations.write(json.dumps(_as_coco(spec, ids, keys)))
                annotations.flush()
                outputs = _detection(spec, annotations.name, keys, reading)
            pipeline.set_outputs(*outputs.values())
        return DALIGenericIterator(
            pipeline,
            list(outputs),
            reader_name=READER,
            last_batch_policy=LastBatchPolicy.PARTIAL,
            auto_reset=True,
            prepare_first_batch=False,  # or the first batches would be made while opening, outside a timed epoch
        )


def _detection(spec: LoaderSpec, annotations: str, keys: list[str], reading: dict[str, Any]) -> dict[str, Any]:
    as_given = {"avoid_class_remapping": True, "size_threshold": 0.0}
    encoded, boxes, labels, id = fn.readers.coco(
        annotations_file=annotations, images=keys, ltrb=True, image_ids=True, **as_given, **reading
    )
    image, boxes = dali_graph.detection(spec, encoded, boxes)
    # The iterator takes only tensors, so boxes and labels are padded to the batch's longest.
    return {"id": id, "image": image, "boxes": fn.pad(boxes), "labels": fn.pad(labels), "count": labels.shape()[0]}


def _as_coco(spec: LoaderSpec, ids: Ints, keys: list[str]) -> dict[str, Any]:
    """The annotations of these images, in the one form from which DALI reads boxes beside plain files."""
    manifest = spec.manifest
    sizes = zip(ids.tolist(), keys, manifest.widths[ids].tolist(), manifest.heights[ids].tolist(), strict=True)
    owners = np.repeat(np.arange(len(manifest)), np.diff(manifest.box_starts))
    kept = np.isin(owners, ids)
    corners = manifest.boxes[kept]
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    rows = zip(owners[kept].tolist(), boxes.tolist(), manifest.box_labels[kept].tolist(), strict=True)
    return {
        "categories": [{"id": label} for label in range(len(manifest.classes))],
        "images": [{"id": id, "file_name": key, "width": width, "height": height} for id, key, width, height in sizes],
        "annotations": [{"image_id": id, "bbox": box, "category_id": label} for id, box, label in rows],
    }
