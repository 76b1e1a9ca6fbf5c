"""Finding a network's inputs in a batch, ours or a user's."""

from collections.abc import Mapping
from typing import Any

import torch

from loaderbench.datasets.errors import UsageError


def images_and_labels(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Batches without labels get zeros, which cost a step the same."""
    if isinstance(batch, Mapping):
        images, labels = batch.get("image"), batch.get("label")
    elif isinstance(batch, tuple | list):
        images, labels = (*batch, None)[:2]
    else:
        images, labels = batch, None
    if len(getattr(images, "shape", ())) < 2:
        raise UsageError("A model needs batches of images: a tensor, (images, labels), or a dict of image and label.")
    images = torch.as_tensor(images).float()
    labels = torch.zeros(len(images)) if labels is None else torch.as_tensor(labels)
    return images, labels.to(images.device, torch.int64)


def detection_targets(batch: Mapping[str, Any]) -> list[dict[str, torch.Tensor]]:
    """As torchvision's detectors take them: label 0 is the background."""
    return [
        {"boxes": boxes, "labels": labels + 1} for boxes, labels in zip(batch["boxes"], batch["labels"], strict=True)
    ]
