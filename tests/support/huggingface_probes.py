"""What the tests of Hugging Face datasets do inside its process."""

import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

from loaderbench.loaders.huggingface import HuggingFace
from specs import ids, written


class Signed:
    """The shared work, which also counts its calls and notes who did it."""

    def __init__(self, work):
        self.work, self.schema, self.collate, self.calls = work, work.schema, work.collate, 0

    def process(self, row):
        self.calls += 1
        return self.work.process(row) | {"pid": os.getpid()}


def two_epochs(folder, knobs, changes):
    loader = HuggingFace().open(replace(written("huggingface", folder, 23, **knobs), **changes))
    return ids(loader), ids(loader)


def sleeps_in_an_epoch(folder, knobs):
    loader = HuggingFace().open(written("huggingface", folder, 23, shard_size=8, **knobs))
    with mock.patch("time.sleep") as sleep:
        ids(loader)
    return sum(call.args[0] for call in sleep.call_args_list)


def workers_busy_on_one_file(folder):
    spec = written("huggingface", folder, 23, row_group_size=6)
    loader = HuggingFace().open(replace(spec, workers=2, work=Signed(spec.work)))
    return sum(key.endswith(".parquet") for key in spec.files), len(
        {pid for batch in loader for pid in batch["pid"].tolist()}
    )


def delivered_and_decoded(folder, knobs, classes):
    spec = replace(written("huggingface", folder, 20, **knobs), world_size=2, classes=classes)
    works = [Signed(spec.work), Signed(spec.work)]
    return [(ids(HuggingFace().open(replace(spec, rank=n, work=work))), work.calls) for n, work in enumerate(works)]


def open_with_a_file_gone(folder):
    spec = written("huggingface", folder, 9, shard_size=3)
    Path(spec.location.url(spec.files[1])).unlink()
    HuggingFace().open(spec)
