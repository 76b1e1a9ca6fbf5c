"""The paper's networks, with random weights: nothing is downloaded."""

from torch import nn
from torchvision import models

from loaderbench.models.consumer import ModelSpec


def resnet18(spec: ModelSpec) -> nn.Module:
    network: nn.Module = models.resnet18(weights=None, num_classes=max(spec.num_classes, 2))
    return network


def fasterrcnn(spec: ModelSpec) -> nn.Module:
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
