import io
import signal
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from libraries import require
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.loaders import spdl
from specs import ids, written


@pytest.fixture
def with_ffmpeg():
    require("spdl")
    if not spdl._has_ffmpeg():
        pytest.skip("FFmpeg's libraries are not installed")


def config(keys):
    (found,), _ = expand(["gpus=0", *keys.split()], False, Groups())
    return found


@pytest.mark.parametrize("name", ["spdl", "litdata"])
@pytest.mark.parametrize(
    ("keys", "decoder"),
    [("", "native"), ("decoder=pil", "pil"), ("reduced_decode=true", "pil"), ("dataset=random_audio", "soundfile")],
)
def test_its_own_decoder_is_the_default_where_it_can_do_the_work(name, keys, decoder, monkeypatch):
    monkeypatch.setattr(spdl, "_has_ffmpeg", lambda: True)
    assert config(f"loader={name} {keys}").decoder == decoder


def test_without_ffmpeg_it_is_the_configuration_with_the_shared_decoder(monkeypatch):
    monkeypatch.setattr(spdl, "_has_ffmpeg", lambda: False)
    assert config("loader=spdl").id == config("loader=spdl decoder=pil").id


def worst_difference_on_noise(root, **knobs):
    """From the shared work's pixels, in 255ths, over each subsampling and both parities of each side."""
    from loaderbench.loaders.spdl.decoder import with_own_decoder

    spec, worst = written("spdl", root, **knobs), 0
    spec = replace(spec, work=replace(spec.work, transform="none"))
    for size in ((32, 32), (33, 32), (32, 47), (51, 37), (64, 50), (5, 5)):
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
        for options in ({"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"format": "png"}):
            noise.save(file := io.BytesIO(), **{"format": "jpeg"} | options)
            row = {"id": 0, "image": file.getvalue(), "label": 0}
            own, shared = (work.process(row)["image"] for work in (with_own_decoder(spec), spec.work))
            worst = max(worst, float((own - shared).abs().mean() * 255))
    return worst


def with_and_without_upsampling(root):
    return worst_difference_on_noise(root), worst_difference_on_noise(root, upsample_chroma=False)


def test_its_decoder_gives_the_shared_works_pixels(with_ffmpeg, within, tmp_path):
    upsampled, stock = within("spdl")(with_and_without_upsampling, tmp_path)
    assert upsampled < 2 < 10 < stock


def signals_caught_after_an_epoch(root):
    caught = []
    signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    spec = written("spdl", root, workers=2)
    assert spdl._has_ffmpeg()
    assert len(ids(spdl.Spdl().open(replace(spec, work=replace(spec.work, decoder="native"))))) == 23
    signal.raise_signal(signal.SIGTERM)
    return caught


def test_a_scripts_handler_of_sigterm_still_runs(with_ffmpeg, within, tmp_path):
    assert within("spdl")(signals_caught_after_an_epoch, tmp_path) == [signal.SIGTERM]
