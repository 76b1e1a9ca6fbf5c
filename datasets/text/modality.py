"""Text, as the harness sees it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.modality import Case, Footprint, Lengths, Modality
from loaderbench.datasets.schema import Schema, Work
from loaderbench.datasets.sources.source import Forecast
from loaderbench.datasets.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from loaderbench.datasets.audit import ContentAudit
    from loaderbench.datasets.objective import Objective
    from loaderbench.settings import Config


class Text(Modality):
    unit, samples = "tokens", "documents"
    decoders, transforms, models, can_bucket = ("none",), ("none",), ("transformer",), True
    remedies = (("dataset.tokenize=ahead", "dataset.packing=true"), ("dataset.packing=true",))

    def work(self, config: "Config", manifest: Manifest) -> Work:
        from loaderbench.datasets.text.work import TextWork

        definition = manifest.metadata.get("tokenizer")
        return TextWork(
            manifest.schema, manifest.metadata["sequence_length"], definition and load_tokenizer(definition)
        )

    def audit(self) -> "type[ContentAudit]":
        from loaderbench.datasets.text.work import TextAudit

        return TextAudit

    def objective(self, schema: Schema) -> "Objective":
        from loaderbench.datasets.text.model import LanguageModeling

        return LanguageModeling()

    def lengths(self, config: "Config", manifest: Manifest) -> Lengths:
        return Lengths(manifest.columns["length"])

    def num_classes(self, manifest: Manifest) -> int:
        return int(manifest.metadata["vocab_size"])

    def summary(self, manifest: Manifest) -> str:
        lengths = manifest.columns["length"]
        each = f"{lengths.min():,} to {lengths.max():,}" if lengths.min() < lengths.max() else f"{lengths[0]:,}"
        return f"{lengths.sum():,} tokens in {len(lengths):,} sequences of {each}"

    def footprint(self, config: "Config", manifest: Manifest | None) -> Footprint | None:
        if manifest is None:
            return None
        length = round(manifest.columns["length"].mean())
        return Footprint(8 * length, f"sequences of about {length:,} tokens", "dataset.sequence_length")

    def costs(self, config: "Config", data: Forecast) -> tuple[float, float]:
        is_padded = not (config.dataset.knobs["packing"] or config.bucketing)
        return 5e-5, 1e-4 * data.extent * (3 if is_padded else 1)

    def conformance_cases(self, part: str, folder: Path) -> list[Case]:
        # Ids on both sides of 2**15, which a signed type would spoil, or of 2**16, which need a wider one.
        middle = 2**16 if part == "remote" else 2**15
        words = {a + b: middle + 500 * (ord(a) - ord("m")) + ord(b) for a in "bdfghklmnprstvw" for b in "aeiou"}
        model = {"type": "WordLevel", "vocab": {"[UNK]": 0} | words, "unk_token": "[UNK]"}
        tokenizer = folder / f"tokenizer-{middle}.json"
        tokenizer.write_text(json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}))
        text = {"dataset": "random_text", "dataset.samples": 53, "dataset.tokenizer": tokenizer, "workers": 0}
        text |= {"dataset.sequence_length": 96}
        # A library that wants an object for each sample declines.
        return {
            "basics": [Case(text | {"workers": 2}, may_decline=True)],
            "corners": [
                Case(text | {"dataset.tokenize": "live", "bucketing": True, "batch_size": 2}, may_decline=True)
            ],
            "remote": [Case(text | {"storage": "minio", "ranks": 2}, may_decline=True)],
        }.get(part, [])
