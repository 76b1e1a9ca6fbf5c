import io
import json

import numpy as np
import pytest
import torch

from commands import BROKEN
from libraries import require_extra
from loaderbench import open_loader
from loaderbench.datasets import catalog
from loaderbench.datasets.audio import recording
from loaderbench.datasets.audio.work import AudioWork
from loaderbench.errors import UsageError
from sources import write, write_parquet

ONCE = "protocol=epochs protocol.epochs=1 workers=0"


@pytest.fixture(autouse=True)
def installed():
    require_extra("audio")


@pytest.fixture
def read(tmp_path):
    def read(path=tmp_path / "set", split="train", **knobs):
        return catalog.prepare("audio", {"path": str(path), **knobs}, split, tmp_path / "data")

    return read


def tones(*hertz, rate=8000, seconds=0.5):
    """A channel for each."""
    return 0.5 * np.sin(2 * np.pi * np.arange(round(rate * seconds))[:, None] * np.array(hertz) / rate)


def encoded(samples=None, format="wav", rate=8000, **options):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, tones(440) if samples is None else samples, rate, format=format, **options)
    return file.getvalue()


def audio_of(content, work):
    return work.process({"id": 0, "label": 0, "audio": content})["audio"]


@pytest.mark.parametrize(("format", "bound"), [("wav", 1e-3), ("flac", 1e-3), ("mp3", 0.1), ("ogg", 0.05)])
@pytest.mark.parametrize("rate", [8000, 44_100])
def test_any_format_and_rate_gives_the_same_signal(read, tmp_path, format, rate, bound):
    write(tmp_path / "set" / "a.WAV", encoded(tones(440, 700, rate=rate), format, rate))  # read by its content
    data = read()
    assert (data.manifest.suffix(0), data.manifest.columns["frames"][0]) == (format, rate // 2)
    expected = tones(440, 700, rate=16_000).T
    for channels, wanted in ((2, expected), (1, expected.mean(0, keepdims=True))):
        audio = audio_of(data.payload(0), AudioWork(16_000, channels))
        assert (audio.shape, audio.dtype) == (wanted.shape, np.float32)
        assert np.abs(audio - wanted)[:, 800:-800].max() < bound


def test_mono_fills_both_channels():
    assert audio_of(encoded(), AudioWork(8000, 2)) == pytest.approx(tones(440, 440).T, abs=1e-4)


def test_the_spectrogram_is_torchs_stft_under_mel_filters():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 1)) + tones(1000, rate=16_000)
    content = encoded(noise, rate=16_000, subtype="FLOAT")
    found = audio_of(content, AudioWork(16_000, 1, mel_bins=40))
    spectra = torch.stft(
        torch.tensor(noise.T),
        400,
        160,
        window=torch.hann_window(400).double(),
        pad_mode="constant",
        return_complex=True,
    )
    corners = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 42) / 2595) - 1)[:, None]
    hertz, widths = np.arange(201) * 40, np.diff(corners, axis=0)
    filters = np.minimum((hertz - corners[:-2]) / widths[:-1], (corners[2:] - hertz) / widths[1:]).clip(0)
    assert found == pytest.approx(np.log(filters @ spectra.abs().numpy() ** 2), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "\ufeffFile_Name;label\r\nclips\\a.wav;NA\r\n;\r\nclips/b.wav;007\r\n"),
        ("metadata.csv", "Recordings,\n\nFile name,Label\nclips/a.wav,NA\nclips/b.wav,007\n"),
        ("list.tsv", "path\tcategory\tsplit\nclips/a.wav\tNA\ttrain\nclips/b.wav\t007\ttrain\nc.wav\tNA\ttest\n"),
        (
            "manifest.jsonl",
            "\n".join(
                json.dumps({"audio_filepath": f"clips/{n}.wav", "label": own}) for n, own in (("a", "NA"), ("b", "007"))
            ),
        ),
    ],
)
def test_a_manifest_gives_the_files_and_their_labels(read, tmp_path, name, content):
    for clip, seconds in {"a": 0.25, "b": 0.5, "unlisted": 1}.items():
        write(tmp_path / "set" / "clips" / f"{clip}.wav", encoded(tones(440, seconds=seconds)))
    file = write(tmp_path / "set" / name, content.encode())
    manifest = read(file if name == "list.tsv" else file.parent).manifest
    labels = [manifest.classes[label] for label in manifest.columns["label"]]
    assert dict(zip(labels, manifest.columns["frames"].tolist(), strict=True)) == {"NA": 2000, "007": 4000}


def test_a_label_is_one_class_however_it_is_encoded(read, tmp_path):
    write(tmp_path / "a.wav", encoded())
    lines = (json.dumps({"path": "a.wav", "label": label}) for label in (10, 2, 2.0, "caf\u00e9", "cafe\u0301"))
    assert read(write(tmp_path / "list.jsonl", "\n".join(lines).encode())).manifest.classes == ["2", "10", "café"]


def test_a_manifests_broken_lines_are_named(read, tmp_path):
    write(tmp_path / "a.wav", encoded())
    file = write(tmp_path / "list.csv", b"path,label,offset\na.wav,x,0.0\ngone.wav,x,\na.wav,,\na.wav,x,soon\n")
    with pytest.raises(
        UsageError,
        match=r"(?s)3 of the.*line 3: there is no file gone.wav.*line 4: it has no label.*line 5: .* no time",
    ):
        read(file)
    assert len(read(file, skip_bad=True)) == 1
    with pytest.raises(UsageError, match=r"names no recording in .*dataset\.root"):
        read(write(file, b"clip\ngone.wav\n"))


def test_recordings_in_parquet_keep_their_bytes_labels_and_splits(read, tmp_path):
    require_extra("text")
    files = [encoded(tones(100 * n)) for n in range(1, 6)]
    features = {"audio": {"_type": "Audio"}, "kind": {"_type": "ClassLabel", "names": ["owl", "wren"]}}
    for split, own in {"train": files[:4], "test": files[4:]}.items():
        columns = {"audio": [{"bytes": one, "path": "a.wav"} for one in own], "kind": [1, 0, 1, 0][: len(own)]}
        write_parquet(tmp_path / "set" / "data" / f"{split}-00000-of-00001.parquet", columns, features, 3)
    data = read()
    assert [(row["audio"], row["label"]) for row in data.rows()] == list(zip(files, [1, 0, 1, 0], strict=False))
    assert (data.manifest.classes, read(split="val").payload(0)) == (["owl", "wren"], files[4])
    assert sorted(read(samples=2).manifest.columns["label"]) == [0, 1]
    with pytest.raises(UsageError, match="Audio is for dataset=audio"):
        catalog.prepare("parquet", {"path": str(tmp_path / "set")}, "train", tmp_path / "data")


def test_a_column_of_parquet_may_give_the_splits_or_the_paths(read, tmp_path):
    require_extra("text")
    files = [encoded(tones(100 * n)) for n in range(1, 4)]
    file = write_parquet(tmp_path / "all.parquet", {"audio": files, "split": ["TRAIN", "test", "train"]})
    assert [row["audio"] for row in read(file).rows()] == files[::2]
    write(tmp_path / "a.wav", files[0])
    assert read(write_parquet(tmp_path / "list.parquet", {"path": ["a.wav"]})).payload(0) == files[0]


def staircase(format="wav", rate=8000):
    """Six seconds, whose pitch is 200 Hz in the first, 400 Hz in the second, and so on."""
    return encoded(np.concatenate([tones(200 * n, rate=rate, seconds=1) for n in range(1, 7)]), format, rate)


def pitches(data):
    """Of each recording, with its seconds."""
    found = []
    for row in data.rows():
        samples, rate = AudioWork(8000, 1).decode(row["audio"])
        hertz = np.abs(np.fft.rfft(samples[:, 0])).argmax() * rate / len(samples)
        found.append((round(hertz, -1), round(len(samples) / rate, 2)))
    return sorted(found)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.csv", "path,start,end,label\ntalk.wav,1,2,x\ntalk.wav,4.5,5,y\n"),
        ("a.csv", "path;Start Time;End Time\ntalk.wav;0:01;0:02\ntalk.wav;4,5;00:00:05.0\n"),
        ("a.csv", "path,begin_ms,duration_ms\ntalk.wav,1000,1000\ntalk.wav,4500,500\n"),
        ("a.tsv", "filename\tonset\toffset\ntalk.wav\t1\t2\ntalk.wav\t4.5\t5\n"),
        (
            "manifest.json",
            '{"audio_filepath": "talk.wav", "offset": 1, "duration": 1, "text": "a"}\n'
            '{"audio_filepath": "talk.wav", "offset": 4.5, "duration": 0.5, "text": "a"}',
        ),
    ],
)
def test_each_row_of_a_table_of_segments_is_that_segment(read, tmp_path, caplog, name, table):
    write(tmp_path / "set" / "talk.wav", staircase())
    for path in (write(tmp_path / "set" / name, table.encode()), tmp_path / "set"):
        assert pitches(read(path, max_seconds=2)) == [(400, 1), (1000, 0.5)]
    assert "Cut 2 of 2 recordings" in caplog.text


@pytest.mark.parametrize("format", ["flac", "mp3", "ogg", "m4a", "webm"])
def test_a_segment_is_found_in_any_format(read, tmp_path, format):
    content = through_ffmpeg(staircase(rate=48_000), format) if format in ("m4a", "webm") else staircase(format)
    write(tmp_path / f"talk.{format}", content)
    table = write(tmp_path / "a.csv", f"path,start,end\ntalk.{format},0,1\ntalk.{format},4,5\n".encode())
    assert pitches(read(table)) == [(200, 1), (1000, 1)]


@pytest.mark.parametrize(
    "table", ["path,from,to\na/0.wav,0,1\na/0.wav,1,2\nb/1.wav,0,1", "path,speech_start\na/0.wav,1\nb/1.wav,2"]
)
def test_times_in_other_words_are_not_passed_over_beside_class_folders(read, tmp_path, table):
    for name in ("a/0.wav", "b/1.wav"):
        write(tmp_path / "set" / name, staircase())
    write(tmp_path / "set" / "parts.csv", table.encode())
    with pytest.raises(UsageError, match=r"(from and to|speech_start).*dataset\.whole_files=true"):
        read()
    assert len(read(whole_files=True)) == 2


def test_files_that_are_cut_already_keep_their_bytes_and_other_overruns_are_refused(read, tmp_path):
    write(tmp_path / "a.wav", content := staircase())
    assert read(write(tmp_path / "a.csv", b"path,start,end\na.wav,58.5,64.5\n")).payload(0) == content
    table = write(tmp_path / "a.csv", b"path,start,end\na.wav,8000,16000\n")
    with pytest.raises(UsageError, match=r"lasts 6.00 s, but its segment is from 8000 .*dataset\.whole_files=true"):
        read(table)
    assert read(table, whole_files=True).payload(0) == content


def through_ffmpeg(wav, format):
    require_extra("video")
    import av

    file, (container, codec) = io.BytesIO(), {"m4a": ("ipod", "aac"), "webm": ("webm", "libopus")}[format]
    with av.open(io.BytesIO(wav)) as source, av.open(file, "w", container) as target:
        stream = target.add_stream(codec, source.streams.audio[0].rate, layout="mono")
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return file.getvalue()


def unfinished_wav():
    """As a recorder leaves it when it is killed: the header's sizes are still those of an empty file."""
    content = staircase()
    return content[:4] + (36).to_bytes(4, "little") + content[8:40] + bytes(4) + content[44:]


def mp3_without_a_length():
    """It starts at a high bit rate, from which libsndfile guesses too short a length."""
    parts = [encoded(tones(440, rate=44_100, seconds=n), rate=44_100) for n in (1, 5)]
    import av

    frames = []
    for part, bit_rate in zip(parts, (320_000, 32_000), strict=True):
        encoder = av.CodecContext.create("mp3", "w")
        encoder.sample_rate, encoder.layout, encoder.format, encoder.bit_rate = 44_100, "mono", "s16p", bit_rate
        with av.open(io.BytesIO(part)) as source:
            frames += [bytes(one) for frame in [*source.decode(audio=0), None] for one in encoder.encode(frame)]
    return b"".join(frames)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("memo.m4a", lambda: through_ffmpeg(staircase(rate=48_000), "m4a")),
        ("unfinished.wav", unfinished_wav),
        ("piped.mp3", mp3_without_a_length),
        ("joined.mp3", lambda: 2 * encoded(np.random.default_rng(0).normal(0, 0.1, 3 * 44_100), "mp3", 44_100)),
    ],
)
def test_what_only_ffmpeg_reads_whole_is_converted_and_counted(read, tmp_path, caplog, monkeypatch, name, content):
    require_extra("video")
    write(tmp_path / "set" / name, content())
    with monkeypatch.context() as patch:
        patch.setattr(recording, "find_spec", lambda _: None)
        with pytest.raises(UsageError, match="loaderbench install video"):
            read()
    samples, rate = AudioWork(8000, 1).decode(read().payload(0))
    assert len(samples) / rate == pytest.approx(6, abs=0.15)
    assert samples[-rate:].std() > 0.05
    assert "Converted 1 of 1 recordings to FLAC" in caplog.text


def noise_as_mp3():
    return encoded(np.random.default_rng(0).normal(0, 0.1, 40_000), "mp3", 44_100)


BROKEN_FILES = {
    "empty": (lambda: b"", "the file is empty"),
    "text": (lambda: b"<html>Not found</html>", "not a whole WAV"),
    "cut wav": (lambda: encoded()[:3000], "cut off"),
    "cut flac": (lambda: encoded(format="flac")[:-200], "not a whole WAV|cut off"),
    "cut ogg": (lambda: encoded(np.random.default_rng(0).normal(0, 0.1, 70_000), "ogg", 44_100)[:-2000], "cut off"),
    "cut mp3": (lambda: noise_as_mp3()[:5000], "cut off after"),
    "silent": (lambda: encoded(np.zeros(0)), "it has no samples"),
    "nan": (lambda: encoded(np.full(9, np.nan), subtype="FLOAT"), "not numbers"),
    "long": (lambda: encoded(tones(440, seconds=3)), r"lasts 3.0 s, above the limit of 2 \(dataset.max_seconds\)"),
}


@pytest.mark.parametrize("kind", BROKEN_FILES)
def test_a_broken_file_is_named_or_counted(read, tmp_path, caplog, kind):
    content, cause = BROKEN_FILES[kind]
    write(tmp_path / "set" / "dog" / "good.wav", encoded())
    write(tmp_path / "set" / "dog" / "bad.wav", content())
    with pytest.raises(UsageError, match=f"bad.wav: .*({cause})"):
        read(max_seconds=2)
    assert len(read(max_seconds=2, skip_bad=True)) == 1
    assert "Skipped 1 of the recordings" in caplog.text


def test_a_wav_from_a_pipe_is_whole(read, tmp_path):
    content = encoded()
    write(tmp_path / "set" / "a.wav", content[:40] + b"\xff" * 4 + content[44:])
    assert read().manifest.columns["frames"].tolist() == [4000]


def test_the_source_of_images_points_here(tmp_path):
    write(tmp_path / "set" / "dog" / "a.wav", encoded())
    with pytest.raises(UsageError, match=r"There is no image .* Its \.wav files are for dataset=audio"):
        catalog.prepare("folder", {"path": str(tmp_path / "set")}, "train", tmp_path / "data")


@pytest.mark.parametrize("format", ["wav", "flac", "mp3"])
def test_random_audio_lasts_as_long_as_its_manifest_says(tmp_path, format):
    data = catalog.prepare("random_audio", {"samples": 3, "format": format}, "train", tmp_path)
    assert [len(AudioWork(8000, 1).decode(row["audio"])[0]) for row in data.rows()] == list(
        data.manifest.columns["frames"]
    )


def test_a_trial_counts_seconds_and_trains_the_model(trials, tmp_path):
    for index, (rate, seconds) in enumerate([(8000, 0.25), (16_000, 1), (44_100, 0.25)]):
        write(tmp_path / "set" / str(index) / "a.wav", encoded(tones(440, rate=rate, seconds=seconds), rate=rate))
    for row in trials(f"dataset=audio dataset.path={tmp_path}/set {ONCE} model=audio_cnn transform=none,log_mel"):
        assert (row["status"], row["unit"], row["units"], row["padding_share"]) == ("ok", "audio_s", 1.5, 0.5)


def test_swapped_channels_are_caught_and_buckets_are_not(trials):
    keys = f"dataset=random_audio dataset.samples=20 dataset.channels=2 {ONCE} loader.adapter="
    (swapped,) = trials(f"{keys}{BROKEN}:SwapsLeftAndRight", "verify")
    assert (swapped["status"], swapped["message"][-9:]) == ("invalid", "in audio.")
    (bucketed,) = trials(f"{keys}null bucketing=true transform=log_mel", "verify")
    assert bucketed["status"] == "ok", bucketed["message"]


def test_open_loader_pads_each_batch_to_its_longest(tmp_path):
    for seconds in (0.25, 0.5):
        write(tmp_path / "set" / f"{seconds}.wav", encoded(tones(440, seconds=seconds)))
    with open_loader({"dataset": "audio", "dataset.path": tmp_path / "set", "workers": 1}, tmp_path / "data") as loader:
        (batch,) = loader
    assert (batch["audio"].shape, sorted(batch["length"].tolist())) == ((2, 1, 8000), [4000, 8000])
    assert not batch["audio"][batch["length"].argmin(), :, 4000:].any()
