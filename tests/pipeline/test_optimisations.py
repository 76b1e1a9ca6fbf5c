"""An optimisation does what it says, or its row says that it cannot."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin

import loaderbench
import picky_steps
import tiny
from commands import BROKEN, own
from libraries import require
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import catalog
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.modality import image_size
from loaderbench.datasets.image.shrunk import original_of, shrunk
from loaderbench.datasets.image.work import ImageWork
from loaderbench.trial.environment import can_retain
from tiny import records

SMALL = "dataset.samples=9 dataset.image_size=16"


def batch_of(work, pictures):
    torch.manual_seed(0)
    return work.collate([tiny.sample(work, id, tiny.encode(picture)) for id, picture in enumerate(pictures)])


@pytest.mark.parametrize(
    "options", [{}, {"transform": "imagenet"}, {"transform": "none"}, {"rect": True, "augment": False}]
)
def test_the_step_gets_the_same_tensors_wherever_they_are_normalised(options):
    host = ImageWork("classification", Size(32, 32), **options)
    device = replace(host, finishes_on_device=True)
    pictures = [tiny.picture(id, 40 + 9 * id, 70 - 9 * id) for id in range(5)]
    expected, handed_over = batch_of(host, pictures)["image"], batch_of(device, pictures)
    finished = device.finish(handed_over)["image"]
    assert (handed_over["image"].dtype, finished.dtype) == (torch.uint8, torch.float32)
    assert torch.equal(finished[expected != 0], expected[expected != 0])
    assert not (finished[expected == 0].abs() > 0.01).any()  # cutouts and padding, whose colour has only 8 bits


@pytest.mark.parametrize(
    ("width", "height", "decoded"), [(403, 301, (51, 38)), (131, 99, (66, 50)), (90, 63, (90, 63))]
)
def test_a_jpeg_is_decoded_at_the_least_size_that_is_not_enlarged(width, height, decoded):
    stock = ImageWork("classification", Size(32, 32), transform="none")
    reduced, picture = replace(stock, reduced_decode=True), tiny.picture(1, width, height)
    assert reduced.decode(tiny.encode(picture)).size == decoded
    difference = 255 * (batch_of(reduced, [picture])["image"] - batch_of(stock, [picture])["image"]).abs().mean()
    assert difference == 0 if decoded == (width, height) else 0 < difference < 2


def test_reduced_decoding_keeps_a_random_crop_its_flip_and_its_boxes(monkeypatch):
    stock = ImageWork("detection", Size(24, 24), transform="paper")
    boxes, encoded = np.array([[60, 50, 150, 160]], np.float32), tiny.encode(tiny.picture(2, 300, 220))
    drafts, draft = [], JpegImagePlugin.JpegImageFile.draft
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "draft", lambda *given: drafts.append(given) or draft(*given))
    for seed in range(6):
        samples = []
        for work in (stock, replace(stock, reduced_decode=True)):
            torch.manual_seed(seed)
            samples.append(tiny.sample(work, 0, encoded, -1, boxes, np.array([1])))
        assert torch.equal(samples[0]["boxes"], samples[1]["boxes"])
        assert 0 < (samples[0]["image"] - samples[1]["image"]).abs().mean() < 0.04
    assert len(drafts) == 6


def test_a_smaller_copy_keeps_shapes_boxes_and_the_bytes_of_small_images(tmp_path):
    data = tiny.prepared(tmp_path / "whole", "detection")
    small = shrunk(data, 45, {"dataset": "tiny"})
    assert original_of(small).folder == data.folder
    assert sum(before.image == after.image for before, after in zip(records(data), records(small), strict=True)) == 11
    for before, after in zip(records(data), records(small), strict=True):
        assert min(after.width, after.height) == min(45, before.width, before.height)
        assert after.width / after.height == pytest.approx(before.width / before.height, rel=0.02)
        assert ImageWork("detection", Size(8, 8)).decode(after.image).size == (after.width, after.height)
        sides = [np.array([record.width, record.height] * 2) for record in (before, after)]
        assert after.boxes / sides[1] == pytest.approx(before.boxes / sides[0])


def test_a_smaller_copy_leaves_the_size_of_a_batch_as_it_was(tmp_path):
    knobs = {"path": str(tiny.image_folder(tmp_path / "photos", 3)), "short_side": 20}
    Image.new("RGB", (32, 32)).save(tmp_path / "photos" / "ant" / "plain.png")
    small = catalog.prepare("folder", knobs, "train", tmp_path / "data")
    assert (set(small.manifest.widths), small.manifest.is_png.sum()) == ({20}, 1)
    assert image_size("folder", knobs, small.manifest) == (32, 32)


def test_verify_gives_the_price_of_each_optimisation(trials, photos):
    def difference(keys):
        (row,) = trials(f"{photos} workers=0 {keys}", "verify")
        assert row["status"] == "ok", row["message"]
        return row["pixel_difference"]

    assert difference("") == difference("normalize=device") == 0
    assert difference("decoder=turbojpeg") < 0.5
    assert 0 < difference("reduced_decode=true") < 2
    assert 0 < difference("dataset.short_side=24") < difference("dataset.short_side=4")
    assert difference("dataset.short_side=4 ranks=2") == pytest.approx(difference("dataset.short_side=4"))
    assert (
        0
        < difference(
            "dataset.short_side=60 reduced_decode=true normalize=device phase=eval rect=true dataset.split=train"
        )
        < 3
    )


def test_the_loader_hands_over_bytes_and_the_step_gets_floats(trials):
    host, device = trials(f"{SMALL} workers=0 normalize=host,device")
    assert "normalize" not in host
    assert (device["status"], device["normalize"]) == ("ok", "device")
    (trained,) = trials(
        f"{SMALL} workers=0 normalize=device model=custom model.factory={picky_steps.__file__}:wants_floats"
    )
    assert trained["status"] == "ok", trained["message"]
    (row,) = trials(f"{SMALL} workers=0 normalize=device loader.adapter={BROKEN}:NormalisesAnyway")
    assert (row["status"], "must be uint8" in row["message"]) == ("invalid", True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("dataset=random_text dataset.samples=9 normalize=device", "no normalize=device for text"),
        (f"{own('healthy')} normalize=device", "custom loader"),
        ("PHOTOS reduced_decode=true decoder=torchcodec", "takes decoder=pil"),
        ("PHOTOS reduced_decode=true loader=dali", "dali does not support"),
        (f"PHOTOS reduced_decode=true loader.adapter={BROKEN}:KnowsOnlyImages", "does not support reduced_decode"),
        (
            f"PHOTOS normalize=device transform=custom transform.factory={picky_steps.__file__}:wants_floats",
            "custom transform",
        ),
        (f"{SMALL} reduced_decode=true", "no JPEG is twice the size"),
        ("PHOTOS decoder=native", "pytorch does not support decoder=native"),
        (f"{SMALL} device_prefetch=true", "without a GPU"),
        (f"{SMALL} model=resnet18 model.cudnn_benchmark=true", "without a GPU"),
        ("PHOTOS dataset.short_side=500", "no image is larger"),
        ("PHOTOS dataset.short_side=20 dataset.in_place=true", "no copy is made"),
    ],
)
def test_an_optimisation_that_cannot_act_is_unsupported(trials, photos, keys, cause):
    (row,) = trials(keys.replace("PHOTOS", photos))
    assert row["status"] == "unsupported"
    assert cause in row["message"]


def test_the_stock_values_change_no_id():
    stock = "normalize=host reduced_decode=false device_prefetch=false allocator=default model.channels_last=false"
    (typed,), (default,) = (expand(["model=resnet18", *keys], False, Groups())[0] for keys in (stock.split(), []))
    assert typed.id == default.id


def test_open_loader_hands_out_what_the_step_got(data_dir):
    keys = {"dataset.samples": 9, "dataset.image_size": 16, "workers": 0, "phase": "eval"}
    with (
        loaderbench.open_loader(keys, data_dir) as host,
        loaderbench.open_loader(keys | {"normalize": "device"}, data_dir) as device,
    ):
        assert torch.equal(next(iter(device))["image"].cpu(), next(iter(host))["image"])


@pytest.mark.parametrize("name", ["spdl", "litdata"])
def test_a_librarys_own_decoder_does_the_work(trials, photos, name):
    require(name)
    adapter = f"loader.adapter={BROKEN}:{name.title()}WithoutPillow"
    (row,) = trials(f"{photos} loader={name} {adapter} decoder=native workers=0 protocol=epochs")
    assert (row["status"], row.get("decoded_by")) == ("ok", name), row["message"]


def test_a_retaining_allocator_faults_no_batch_in_twice(trials, results):
    if not can_retain():
        pytest.skip("The C library here is not glibc")
    keys = f"dataset.samples=8 workers=0 model=custom model.factory={picky_steps.__file__}:counts_faults"
    rows = trials(f"{keys} protocol=epochs protocol.epochs=1 allocator=default,retain")
    default, retained = (int(results.log_path(row["trial_id"]).read_text()) for row in rows)
    assert retained < default / 10


def test_open_loader_says_how_to_get_the_allocator_and_leaves_it_alone(data_dir):
    keys = {"dataset.samples": 9, "dataset.image_size": 16, "workers": 0, "allocator": "retain"}
    with pytest.warns(UserWarning, match="MALLOC_TRIM_THRESHOLD_=.* MALLOC_MMAP_MAX_=0") as said:
        loaderbench.open_loader(keys, data_dir).close()
    assert said[0].filename == __file__
    assert "MALLOC_MMAP_MAX_" not in os.environ
