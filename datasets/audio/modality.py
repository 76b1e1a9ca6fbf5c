"""Audio, as the harness sees it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loaderbench.datasets.extras import import_extra
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.modality import Case, Footprint, Lengths, Modality
from loaderbench.datasets.schema import Schema, Work
from loaderbench.datasets.sources.source import Forecast

if TYPE_CHECKING:
    from loaderbench.datasets.audit import ContentAudit
    from loaderbench.datasets.objective import Objective
    from loaderbench.settings import Config


class Audio(Modality):
    unit, samples = "audio_s", "recordings"
    decoders, transforms, models, can_bucket = ("soundfile",), ("none", "log_mel"), ("audio_cnn",), True
    remedies = (("WAV files",), ("files stored at dataset.sample_rate", "spectrograms on the accelerator"))

    def work(self, config: "Config", manifest: Manifest) -> Work:
        from loaderbench.datasets.audio.work import AudioWork

        import_extra("audio")
        knobs = config.dataset.knobs
        return AudioWork(knobs["sample_rate"], knobs["channels"], config.transform.knobs.get("mel_bins"))

    def audit(self) -> "type[ContentAudit]":
        from loaderbench.datasets.audio.work import AudioAudit

        return AudioAudit

    def objective(self, schema: Schema) -> "Objective":
        from loaderbench.datasets.audio.model import AudioClassification

        return AudioClassification()

    def lengths(self, config: "Config | None", manifest: Manifest) -> Lengths:
        return Lengths(manifest.columns["frames"] / manifest.columns["rate"])

    def summary(self, manifest: Manifest) -> str:
        rates, channels = (", ".join(map(str, np.unique(manifest.columns[name]))) for name in ("rate", "channels"))
        seconds = self.lengths(None, manifest).units.sum()
        kinds = f"classes: {len(manifest.classes):,}; Hz: {rates}; channels: {channels}"
        return f"{len(manifest):,} recordings of {seconds:,.2f} s in all ({kinds})"

    def footprint(self, config: "Config", manifest: Manifest | None) -> Footprint | None:
        if manifest is None or config.transform.name != "none":
            return None
        seconds, knobs = self.lengths(config, manifest).units.mean(), config.dataset.knobs
        nbytes = round(4 * seconds * knobs["sample_rate"] * knobs["channels"])
        return Footprint(nbytes, f"recordings of about {seconds:,.0f} s", "dataset.sample_rate")

    def costs(self, config: "Config", data: Forecast) -> tuple[float, float]:
        return 1e-3 * data.extent, 2e-3 * data.extent * (1 if config.bucketing else 3)

    def conformance_cases(self, part: str, folder: Path) -> list[Case]:
        audio = {"dataset": "audio", "dataset.path": _mixed_recordings(folder / "audio"), "workers": 0}
        audio |= {"dataset.sample_rate": 8000, "dataset.channels": 2}
        return {
            "basics": [Case(audio | {"workers": 2})],
            "remote": [Case(audio | {"storage": "minio", "ranks": 2, "filter": ["0", "2"], "transform": "log_mel"})],
        }.get(part, [])


def _mixed_recordings(root: Path) -> Path:
    """Of every format, at three rates, mono and stereo."""
    import soundfile

    for index in range(0 if root.is_dir() else 37):
        rate, suffix = (8000, 16_000, 22_050)[index % 3], ("wav", "flac", "mp3", "ogg")[index % 4]
        phases = np.arange(rate // 10 + 97 * index)[:, None] * np.array([0.05, 0.11])[: 1 + index % 5 % 2]
        path = root / str(index // 2 % 3) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.5 * np.sin(phases + index), rate)
    return root
