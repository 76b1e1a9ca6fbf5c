"""The work that every loader does on audio: decode, mix the channels, resample, perhaps a spectrogram, and pad."""

import io
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from loaderbench.datasets.audio.sources import SCHEMA
from loaderbench.datasets.audit import ContentAudit
from loaderbench.datasets.padding import PaddedLayout, PaddedWork
from loaderbench.datasets.schema import Row, Sample

Signal = NDArray[np.float32]
WINDOW_S, HOP_S = 0.025, 0.010
_SILENCE = 1e-10


@dataclass(frozen=True)
class AudioWork(PaddedWork):
    """A batch has `id`, `label` and `length` (int64), and `audio` (float32), padded with 0 on its last axis.

    That is N × channels × samples; or with `mel_bins`, N × channels × bins × windows of natural logarithms.
    """

    key, schema, decoder = "audio", SCHEMA, "soundfile"
    ints = ("id", "label", "length")

    sample_rate: int
    channels: int
    mel_bins: int | None = None
    skips_payload: bool = False  # each recording is one sample of silence

    def decode(self, payload: bytes) -> tuple[Signal, int]:
        import soundfile

        if self.skips_payload:
            return np.zeros((1, 1), np.float32), self.sample_rate
        samples, rate = soundfile.read(io.BytesIO(payload), dtype="float32", always_2d=True)
        return samples, rate

    def for_ids(self) -> "AudioWork":
        return replace(self, mel_bins=None, skips_payload=True)

    def process(self, row: Row) -> Sample:
        import soxr

        samples, rate = self.decode(row["audio"])
        if samples.shape[1] not in (1, self.channels):
            samples = samples @ np.full((samples.shape[1], 1), 1 / samples.shape[1], np.float32)
        if rate != self.sample_rate:
            samples = soxr.resample(samples, rate, self.sample_rate)
        audio = self._log_mel(samples.T) if self.mel_bins else samples.T
        audio = np.broadcast_to(audio, (self.channels, *audio.shape[1:]))
        return {"id": int(row["id"]), "label": int(row["label"]), "audio": audio, "length": audio.shape[-1]}

    def _log_mel(self, audio: Signal) -> Signal:
        window, filters = self._window_and_filters
        half, hop = len(window) // 2, round(HOP_S * self.sample_rate)
        centred = np.pad(audio, ((0, 0), (half, len(window) - half)))
        spectra = np.fft.rfft(sliding_window_view(centred, len(window), axis=1)[:, ::hop] * window)
        power = (spectra.real**2 + spectra.imag**2).astype(np.float32, copy=False)
        energies: Signal = np.log(np.maximum(power @ filters, _SILENCE))
        return energies.transpose(0, 2, 1)

    @cached_property
    def _window_and_filters(self) -> tuple[Signal, Signal]:
        """A periodic Hann window, and triangles that are evenly spaced on HTK's mel scale."""
        size = round(WINDOW_S * self.sample_rate)
        mels = np.linspace(0, np.log1p(self.sample_rate / 2 / 700), (self.mel_bins or 0) + 2)
        corners, hertz = 700 * np.expm1(mels), np.fft.rfftfreq(size, 1 / self.sample_rate)
        filters = [np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(len(corners) - 2)]
        return np.hanning(size + 1)[:-1].astype(np.float32), np.stack(filters, 1, dtype=np.float32)


class AudioAudit(ContentAudit):
    layout, bound = PaddedLayout, 1e-4
