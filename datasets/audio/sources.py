"""A user's own recordings, and made-up ones. The manifest has each one's `rate`, `channels` and `frames`."""

import io
import math
from dataclasses import dataclass
from typing import IO

import numpy as np

from loaderbench.datasets.audio import recording
from loaderbench.datasets.schema import Field, Row, Schema
from loaderbench.datasets.sources.media import Loaded, MediaSource
from loaderbench.datasets.sources.source import SUFFIXES, GeneratedSource, Segment
from loaderbench.errors import unknown

SCHEMA = Schema(
    Field("audio", "bytes", media="audio"),
    Field("label", "int"),
    modality="audio",
    task="audio_classification",
    suffixes=recording.SUFFIXES,
)
MEDIAN_S, SIGMA, LONGEST_S = 2.0, 0.6, 15.0
_BYTES_A_SAMPLE = {"wav": 2.0, "flac": 1.5, "mp3": 0.3}  # not Ogg, whose encoder never writes the same bytes twice
_MP3_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)


@dataclass(frozen=True, kw_only=True)
class Recordings(MediaSource):
    modality, noun, schema, suffixes = "audio", "recording", SCHEMA, SUFFIXES["audio"]
    expected = (
        "expected PATH/CLASS/a.wav, PATH/train/CLASS/a.wav, files straight in PATH, a CSV or JSONL of them, or Parquet"
    )

    sample_rate: int = 16_000
    channels: int = 1

    def load(self, file: IO[bytes], segment: Segment | None) -> Loaded:
        return recording.load_recording(file, segment, self.max_seconds)


@dataclass(frozen=True, kw_only=True)
class RandomAudio(GeneratedSource):
    """Tones in noise, whose durations are log-normal, as those of utterances are."""

    modality, schema = "audio", SCHEMA
    counts = {"train": 4000, "val": 400}  # noqa: RUF012

    format: str = "flac"
    source_rate: int = 22_050
    sample_rate: int = 16_000
    channels: int = 1

    def __post_init__(self) -> None:
        if self.format not in _BYTES_A_SAMPLE:
            raise unknown("dataset.format", self.format, _BYTES_A_SAMPLE)
        if self.format == "mp3" and self.source_rate not in _MP3_RATES:
            raise unknown("dataset.source_rate for MP3", str(self.source_rate), map(str, _MP3_RATES))

    @property
    def settings(self) -> object:
        return self.format, self.source_rate, self.channels

    def typical(self) -> tuple[int, float]:
        seconds = MEDIAN_S * math.exp(SIGMA**2 / 2)
        return round(seconds * self.source_rate * self.channels * _BYTES_A_SAMPLE[self.format]), seconds

    def generate(self, id: int, rng: np.random.Generator) -> Row:
        import soundfile

        frames = math.ceil(self.source_rate * min(rng.lognormal(math.log(MEDIAN_S), SIGMA), LONGEST_S))
        phases = np.arange(frames)[:, None] * rng.uniform(0.02, 0.5, self.channels)
        file = io.BytesIO()
        samples = 0.3 * np.sin(phases) + rng.normal(0, 0.01, phases.shape)
        soundfile.write(file, samples, self.source_rate, format=self.format)
        facts = {"rate": self.source_rate, "channels": self.channels, "frames": frames}
        return {
            "id": id,
            "label": id % len(self.classes),
            "audio": file.getvalue(),
            "suffix": SCHEMA.suffixes.index(self.format),
            **facts,
        }
