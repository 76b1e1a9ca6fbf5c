"""The paper's networks, with random weights so that nothing is downloaded, and how each task's are stepped."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torchvision import models

from loaderbench.datasets.objective import Objective, best_class
from loaderbench.errors import UsageError

if TYPE_CHECKING:
    from loaderbench.models.steps import ModelSpec


class Classification(Objective):
    """A prediction is the best class, its score and the loss."""

    def network(self, spec: "ModelSpec") -> nn.Module:
        network: nn.Module = models.resnet18(weights=None, num_classes=max(spec.num_classes, 2))
        return network

    def loss(self, network: nn.Module, batch: Any) -> torch.Tensor:
        images, labels = _images_and_labels(batch)
        if network.training != (len(images) > 1):
            network.train(len(images) > 1)  # batch norm cannot train on one value, and a last batch may be one
        return nn.functional.cross_entropy(network(images), labels)

    def predict(self, network: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        images, labels = _images_and_labels(batch)
        return best_class(network(images), labels)


class Detection(Objective):
    """For torchvision's detectors, whose label 0 is the background and which give no loss outside training."""

    def network(self, spec: "ModelSpec") -> nn.Module:
        # The batch comes resized and normalised, so the network's own transform is told to do neither.
        network: nn.Module = models.detection.fasterrcnn_resnet50_fpn(
            weights=None,
            weights_backbone=None,
            num_classes=spec.num_classes + 1,
            min_size=min(spec.image_size),
            max_size=max(spec.image_size),
            image_mean=[0.0] * 3,
            image_std=[1.0] * 3,
        )
        return network

    def loss(self, network: nn.Module, batch: Any) -> torch.Tensor:
        objects = zip(batch["boxes"], batch["labels"], strict=True)
        targets = [{"boxes": boxes, "labels": labels + 1} for boxes, labels in objects]
        return torch.stack(list(network(list(batch["image"]), targets).values())).sum()

    def predict(self, network: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        found = network(list(batch["image"]))  # best first; the padding stands in where nothing was found
        label = torch.cat([nn.functional.pad(image["labels"], (0, 1))[:1] for image in found]) - 1
        score = torch.cat([nn.functional.pad(image["scores"], (0, 1))[:1] for image in found]).float()
        return {"label": label, "score": score}

    def optimiser(self, network: nn.Module, fused: bool | None) -> torch.optim.Optimizer:
        optimiser = torch.optim.SGD(network.parameters(), lr=1e-4, momentum=0.9, fused=fused)
        # The fused step leaves its buffers uninitialised if the scaler skips the first update, as it often does.
        for parameter in network.parameters():
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser


def _images_and_labels(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Of our batches or a user's. Those without labels get zeros, which cost a step the same."""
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
