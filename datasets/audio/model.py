"""A small convolutional classifier of waveforms or spectrograms, with random weights."""

from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from loaderbench.datasets.audio.work import HOP_S, WINDOW_S, AudioWork
from loaderbench.datasets.objective import Classifier

if TYPE_CHECKING:
    from loaderbench.models.steps import ModelSpec

WIDTH, LAYERS = 128, 3


class AudioCNN(nn.Module):
    """Its first layer takes a waveform in the spectrogram's windows, so both cost about the same."""

    def __init__(self, work: AudioWork, num_classes: int) -> None:
        super().__init__()
        kernel, stride = (3, 1) if work.mel_bins else (round(s * work.sample_rate) for s in (WINDOW_S, HOP_S))
        layers = [nn.Conv1d(work.channels * (work.mel_bins or 1), WIDTH, kernel, stride, kernel // 2)]
        layers += [nn.Conv1d(WIDTH, WIDTH, 5, 2, 2) for _ in range(LAYERS)]
        self.body = nn.Sequential(*(nn.Sequential(layer, nn.GroupNorm(8, WIDTH), nn.GELU()) for layer in layers))
        self.head = nn.Linear(WIDTH, num_classes)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.body(audio.flatten(1, -2)).mean(-1))
        return logits


class AudioClassification(Classifier):
    key = "audio"

    def network(self, spec: "ModelSpec") -> nn.Module:
        return AudioCNN(cast(AudioWork, spec.work), max(spec.num_classes, 2))
