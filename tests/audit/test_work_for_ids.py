"""The resume audit's legs skip decoding, which must change neither an id nor a random draw."""

import pytest
import torch

import tiny
from libraries import require_extra
from loaderbench.audit.resume import Delivery, ResumeAudit
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import catalog
from loaderbench.datasets.audio.work import AudioWork
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.work import ImageWork
from loaderbench.datasets.text.source import RandomText
from loaderbench.datasets.text.work import TextWork
from loaderbench.datasets.video.work import VideoWork


def ids_and_next_draw(work, rows):
    torch.manual_seed(0)
    return work.collate([work.process(row) for row in rows])["id"].tolist(), torch.rand(()).item()


@pytest.mark.parametrize(
    ("dataset", "work"),
    [
        ("random_photos", ImageWork("classification", Size(32, 32))),
        ("random_photos", ImageWork("classification", Size(32, 32), "imagenet", reduced_decode=True)),
        ("random_photos", ImageWork("classification", Size(32, 32), augment=False, rect=True)),
        ("random_boxes", ImageWork("detection", Size(32, 32), finishes_on_device=True)),
        ("random_text", TextWork(RandomText().schema, 64, None)),
        ("random_audio", AudioWork(16_000, 2, mel_bins=8)),
        ("random_video", VideoWork(4, 2, Size(16, 16))),
    ],
)
def test_ids_and_draws_are_those_of_the_real_work_and_no_payload_is_read(dataset, work, data_dir):
    require_extra(work.schema.modality)
    rows = list(catalog.prepare(dataset, {"samples": 5}, "train", data_dir).rows())
    unreadable = [row | {work.schema.payload.name: b"?"} for row in rows]
    assert ids_and_next_draw(work.for_ids(), unreadable) == ids_and_next_draw(work, rows)


def test_a_user_s_transform_still_runs_since_it_may_draw(tmp_path):
    (tmp_path / "own.py").write_text("import torch\ndef make(work): return lambda picture: torch.rand(3, 2, 2)\n")
    work = ImageWork("classification", Size(32, 32), factory=f"{tmp_path}/own.py:make")
    rows = list(tiny.prepared(tmp_path, count=3).rows())
    assert ids_and_next_draw(work.for_ids(), rows) == ids_and_next_draw(work, rows)


def test_the_restart_that_is_timed_is_the_one_that_decodes():
    decoding = []

    def run(leg):
        decoding.append(leg.decodes)
        return [Delivery(states=dict.fromkeys(leg.saves, b""), first_batch_s=7 if leg.decodes else 1)]

    (config,), _ = expand(["gpus=0"], False, Groups())
    audit = ResumeAudit(run, 15, config)
    audit.run()
    assert (audit.metrics["resume_s"], sum(decoding)) == (7, 1)
