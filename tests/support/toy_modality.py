"""A whole modality in one file: short runs of notes, with fields of every kind, packed into one file."""

from dataclasses import dataclass

import numpy as np

from loaderbench.datasets.modality import Case, Lengths, Modality
from loaderbench.datasets.schema import Field, Schema, Work
from loaderbench.datasets.sources.source import Contents, Recipe, Source

MOODS = ["calm", "brisk", "grave"]
SCHEMA = Schema(
    Field("notes", "array", "uint16", (None,)),
    Field("moods", "array", "int64", (None,)),
    (Field("tempo", "int"), Field("title", "bytes"), Field("chords", "array", "float32", (None, 3))),
    modality=f"{__file__}:Music",
    task="humming",
)


def tune(id):
    """Every fourth has no mood, no title and no chords."""
    return {
        "id": id,
        "notes": np.arange(65_000 - id, 65_001 - id + id % 9, dtype=np.uint16),
        "moods": (id + np.arange(id % 4)) % 3,
        "tempo": 60 - id,
        "title": b"\xff\0" * (id % 4),
        "chords": np.full((id % 4, 3), id / 7, np.float32),
    }


@dataclass(frozen=True, kw_only=True)
class Tunes(Source):
    schema = SCHEMA

    def recipe(self, split, data_dir):
        count = self.samples or 41
        return Recipe(count, lambda: Contents(MOODS, count, 20 * count, (tune(id) for id in range(count))))


class Humming(Work):
    decoder, schema = "numpy", SCHEMA

    def decode(self, payload):
        return payload.astype(np.int64)

    def process(self, row):
        extras = [row["tempo"], *row["moods"], *row["title"], *row["chords"].sum(1)]
        return {"id": int(row["id"]), "notes": self.decode(row["notes"]), "extras": np.array(extras, np.float64)}

    def collate(self, samples):
        import torch

        pad = torch.nn.utils.rnn.pad_sequence
        padded = {name: pad([torch.from_numpy(each[name]) for each in samples], True) for name in ("notes", "extras")}
        return {"id": torch.tensor([sample["id"] for sample in samples]), **padded}


class Music(Modality):
    unit = "notes"

    def lengths(self, config, manifest):
        return Lengths(manifest.nbytes // 2)

    def work(self, config, manifest):
        return Humming()

    def audit(self):
        from loaderbench.datasets.audit import ContentAudit

        return ContentAudit

    def conformance_cases(self, part, folder):
        return {
            "basics": [Case({"workers": 0}), Case({"workers": 1, "filter": ["grave"]})],
            "ranks": [Case({"workers": 0, "ranks": 2}, "run")],
            "remote": [Case({"workers": 0, "storage": "minio"})],
        }.get(part, [])
