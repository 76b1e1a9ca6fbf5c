import io
import subprocess
from ctypes.util import find_library
from types import SimpleNamespace

import numpy as np
import pytest

from commands import BROKEN
from libraries import missing, require_extra
from loaderbench import open_loader
from loaderbench.datasets import catalog
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.video import decoders
from loaderbench.datasets.video.sources import drifting, encode
from loaderbench.datasets.video.work import VideoAudit, VideoWork
from loaderbench.errors import Unsupported, UsageError
from sources import write

ONCE = "protocol=epochs protocol.epochs=1 workers=0"
SMALL = "dataset=random_video dataset.samples=20 dataset.source_size=16 dataset.source_frames=30 dataset.image_size=16"
COUNT = 24


@pytest.fixture(autouse=True)
def installed():
    require_extra("video")


@pytest.fixture
def read(tmp_path):
    return lambda **knobs: catalog.prepare(
        "video", {"path": str(tmp_path / "set"), **knobs}, "train", tmp_path / "data"
    )


def require_ffmpeg():
    if not find_library("avcodec"):
        missing("FFmpeg is not installed")


def numbered(count=COUNT):
    """A frame's brightness tells its index."""
    return [np.full((32, 48, 3), 10 * index, np.uint8) for index in range(count)]


def through_ffmpeg(tmp_path, before, after=""):
    require_ffmpeg()
    source = write(tmp_path / "source.mp4", encode(numbered(), options={"g": "12"}))
    command = [
        "ffmpeg",
        "-v",
        "error",
        *before.split(),
        "-i",
        source,
        "-c",
        "copy",
        *after.split(),
        tmp_path / "made.mp4",
    ]
    subprocess.run(command, check=True)
    return (tmp_path / "made.mp4").read_bytes()


GROUPS = {"g": "6", "bf": "2", "sc_threshold": "0", "b_strategy": "0"}
FILES = {
    "plain.MP4": lambda: encode(numbered(), options=GROUPS),
    "open groups.mp4": lambda: encode(numbered(), options=GROUPS | {"x264-params": "open-gop=1"}),
    "no count.mkv": lambda: encode(numbered(), "matroska", options=GROUPS),
    "variable.mkv": lambda: encode(numbered(), "matroska", options=GROUPS, times=[n * n for n in range(COUNT)]),
    "variable.mp4": lambda: encode(numbered(), options={"g": "6"}, times=[n + n // 5 * 7 for n in range(COUNT)]),
    "vp9.webm": lambda: encode(numbered(), "webm", "libvpx-vp9", {"g": "6"}),
    "plain.avi": lambda: encode(numbered(), "avi", "mpeg4", {"g": "6"}),
    "reordered.avi": lambda: encode(numbered(), "avi", "mpeg4", GROUPS | {"qmax": "2"}),
    "h264.avi": lambda: encode(numbered(), "avi", options=GROUPS),
}


@pytest.mark.parametrize("decoder", ["pyav", "torchcodec"])
@pytest.mark.parametrize("name", FILES)
def test_every_start_gives_the_right_frames(read, tmp_path, name, decoder):
    if decoder == "torchcodec":
        require_ffmpeg()
    write(tmp_path / "set" / name, FILES[name]())
    data, work = read(), VideoWork(3, 4, Size(8, 8), decoder)
    row = data.row(0)
    if decoder == "torchcodec" and name in ("reordered.avi", "h264.avi"):
        with pytest.raises(Unsupported, match="wrong frames of 1 of the clips"):
            find_modality("video").work(SimpleNamespace(decoder=decoder), data.manifest)
        return
    assert row["frames"] == COUNT
    assert row["seekable"] == (name != "h264.avi")
    for start in range(work.last_start(COUNT) + 1):
        frames = work.decode(row["video"], work.indices(start, COUNT), row["seekable"])
        assert [round(frame.mean() / 10) for frame in frames] == [start, start + 4, start + 8]


def test_what_an_edit_has_trimmed_is_no_frame(read, tmp_path):
    write(tmp_path / "set" / "a.mp4", through_ffmpeg(tmp_path, "-ss 0.2"))
    row = read().row(0)
    sample = VideoWork(18, 1, Size(8, 8)).process(row)
    assert (row["frames"], row["seekable"]) == (18, 1)
    assert (sample["video"].mean((1, 2, 3)) * 25.5).round().tolist() == list(range(6, COUNT))


def test_a_phones_video_is_turned_upright_by_both_decoders(tmp_path):
    require_ffmpeg()
    import av

    file, pixels = io.BytesIO(), np.zeros((32, 48, 3), np.uint8)
    pixels[:8] = 255
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, width=48, height=32)
        stream.set_display_rotation(90)  # anticlockwise, so the top goes to the left
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)) + stream.encode())
    for decode in (decoders.by_seeking, decoders.in_sequence, decoders.with_torchcodec):
        (frame,) = decode(file.getvalue(), [0])
        assert (frame.shape, frame[:, :6].min() > 200, frame[:, 10:].max() < 50) == ((48, 32, 3), True, True)


@pytest.mark.parametrize("name", ["plain.MP4", "no count.mkv", "vp9.webm", "h264.avi"])
def test_each_row_of_a_table_of_segments_has_the_frames_of_that_time(read, tmp_path, name):
    write(tmp_path / "set" / name, FILES[name]())
    write(tmp_path / "set" / "a.csv", f"path,label,time_start,time_end\n{name},a,0,0.1\n{name},b,0.5,0.7\n".encode())
    found = {
        row["label"]: [round(frame.mean() / 10) for frame in decoders.in_sequence(row["video"], range(row["frames"]))]
        for row in read().rows()
    }
    assert found == {0: [0, 1, 2], 1: [15, 16, 17, 18, 19, 20]}


def test_anomalies_are_counted(read, tmp_path):
    for name in ("plain.MP4", "no count.mkv", "variable.mkv"):
        write(tmp_path / "set" / name, FILES[name]())
    anomalies = "2 without a frame count in the header; 1 with a variable frame rate"
    assert find_modality("video").summary(read().manifest) == f"3 clips of 72 frames in all (classes: 1; {anomalies})"


def cut(format, codec="libx264"):
    content = encode(drifting(np.random.default_rng(0), 50, 64), format, codec, {"g": "2"})
    return content[: len(content) // 2]


BROKEN_FILES = {
    "cut.mp4": (lambda: cut("mp4"), "not a whole MP4"),
    "cut.mkv": (lambda: cut("matroska"), "cut off after"),
    "cut.avi": (lambda: cut("avi", "mpeg4"), "cut off after"),
    "list.mp4": (lambda: b"ffconcat version 1.0\nfile good.mp4\n", "not a whole MP4"),
    "long.mp4": (lambda: encode(numbered(3), times=[0, 45, 90]), r"above the limit of 2 \(dataset.max_seconds\)"),
}


@pytest.mark.parametrize("name", BROKEN_FILES)
def test_a_broken_file_is_named_or_counted(read, tmp_path, caplog, name):
    content, cause = BROKEN_FILES[name]
    write(tmp_path / "set" / "good.mp4", encode(numbered(2)))
    write(tmp_path / "set" / name, content())
    with pytest.raises(UsageError, match=f"{name}: .*{cause}"):
        read(max_seconds=2)
    assert len(read(max_seconds=2, skip_bad=True)) == 1
    assert "Skipped 1 of the clips" in caplog.text


@pytest.mark.parametrize("interval", [1, 7, 100])
def test_random_video_has_its_keyframes_where_it_says(tmp_path, interval):
    knobs = {"samples": 1, "source_size": 32, "source_frames": 20, "keyframe_interval": interval}
    container, stream = decoders.open_video(catalog.prepare("random_video", knobs, "train", tmp_path).payload(0))
    assert [frame.key_frame for frame in container.decode(stream)] == [not index % interval for index in range(20)]


def test_a_short_clip_is_padded_and_counted_and_the_model_trains(trials, tmp_path, caplog):
    for count in (3, COUNT):
        write(tmp_path / "set" / f"{count}.mp4", encode(numbered(count)))
    (row,) = trials(
        f"dataset=video dataset.path={tmp_path}/set dataset.frames=4 dataset.image_size=16 {ONCE} model=video_cnn"
    )
    assert (row["status"], row["unit"], row["units"], row["padding_share"]) == ("ok", "frames", 2 + 4, 0.25)
    assert "1 of the clips are too short for 4 frames at a stride of 2" in caplog.text


@pytest.mark.parametrize(
    ("adapter", "problem"),
    [
        ("SwapsColours", "differs from the source"),
        ("PlaysBackwards", "differs from the source"),
        ("SeeksOneFrameOff", "differs from the source"),
        ("StartsInTheMiddle", "started at the same frame"),
    ],
)
def test_a_broken_adapter_is_caught(trials, adapter, problem):
    (row,) = trials(f"{SMALL} dataset.frames=2 {ONCE} loader.adapter={BROKEN}:{adapter}", "verify")
    assert row["status"] == "invalid"
    assert problem in row["message"]


def test_a_wrong_frame_is_caught_where_the_scene_hardly_changes(read, tmp_path):
    fading = [np.full((32, 32, 3), 100 + index, np.uint8) for index in range(9)]
    write(tmp_path / "set" / "a.mkv", encode(fading, "matroska", "libx264", {"qp": "0"}))
    data, work = read(), VideoWork(1, 1, Size(8, 8))
    batch = work.collate([VideoWork(1, 1, Size(8, 8), augment=False).process(data.row(0))])
    audit = VideoAudit(data, work, 1, tolerance=2)
    audit(batch)
    assert audit.found() == []
    audit(batch | {"start": batch["start"] + 1})
    assert audit.found() == ["In place of frame 5, clip 0 has its neighbour."]


def test_torchcodec_passes_the_audit_in_validation(trials):
    require_ffmpeg()
    (row,) = trials(f"{SMALL} dataset.frames=2 {ONCE} decoder=torchcodec phase=eval", "verify")
    assert (row["status"], row["decoded_by"]) == ("ok", "torchcodec"), row["message"]


def test_open_loader_gives_the_middle_clip_in_validation(tmp_path):
    write(tmp_path / "set" / "a.mp4", encode(numbered()))
    keys = {"dataset": "video", "dataset.path": tmp_path / "set", "dataset.frames": 4, "phase": "eval", "workers": 1}
    with open_loader(keys, tmp_path / "data", overrides={"dataset.split": "train"}) as loader:
        (batch,) = loader
    assert (batch["video"][0].mean((1, 2, 3)) * 25.5).round().tolist() == [8, 10, 12, 14]
