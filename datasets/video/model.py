"""A small classifier of clips by 3D convolutions, with random weights."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import nn

from loaderbench.datasets.objective import Classifier

if TYPE_CHECKING:
    from loaderbench.models.steps import ModelSpec

WIDTHS = (32, 64, 128, 256)


class VideoCNN(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        layers = [nn.Conv3d(3, WIDTHS[0], (1, 7, 7), (1, 4, 4), (0, 3, 3))]
        layers += [nn.Conv3d(before, after, 3, 2, 1) for before, after in pairwise(WIDTHS)]
        self.body = nn.Sequential(*(nn.Sequential(one, nn.GroupNorm(8, one.out_channels), nn.ReLU()) for one in layers))
        self.head = nn.Linear(WIDTHS[-1], num_classes)

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.body(video.transpose(1, 2)).mean((2, 3, 4)))
        return logits


class VideoClassification(Classifier):
    key = "video"

    def network(self, spec: "ModelSpec") -> nn.Module:
        return VideoCNN(max(spec.num_classes, 2))
