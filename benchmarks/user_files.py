"""Made-up files, laid out as users have theirs. No code of the package's makes the media, so none is tuned to them."""

import itertools
import json
import sys
import wave
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import simulated

CLASSES = 10


@dataclass(frozen=True)
class Input:
    dataset: str | None  # the option of `dataset` that reads it
    usual: int  # how many of its things there are at the usual size
    write: Callable[[Path, int], object]

    def made(self, folder: Path, size: int) -> Path:
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            unfinished.mkdir(parents=True)
            self.write(unfinished, self.usual * size)
            unfinished.rename(folder)
        return folder


def in_classes(write_one: Callable[[Path, np.random.Generator], None], suffix: str, folder: Path, count: int) -> None:
    for label in range(CLASSES):
        (folder / f"class {label}").mkdir()
    paths = (folder / f"class {number % CLASSES}" / f"take_{number}.{suffix}" for number in range(count))
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_one, paths, map(np.random.default_rng, range(count)), chunksize=20))


def picture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Patches of colour, with grain."""
    patches = Image.fromarray(rng.integers(0, 224, (height // 16 + 1, width // 16 + 1, 3), np.uint8))
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.BILINEAR))
    return smooth + rng.integers(0, 32, (height, width, 1), np.uint8)


def photograph(path: Path, rng: np.random.Generator) -> None:
    Image.fromarray(picture(rng, *rng.integers(320, 640, 2))).save(path, quality=90)


def thumbnail(path: Path, rng: np.random.Generator) -> None:
    Image.fromarray(picture(rng, 32, 32)).save(path, quality=90)


def recording(path: Path, rng: np.random.Generator) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes(rng.integers(-3000, 3000, int(44_100 * rng.uniform(0.5, 2)), np.int16).tobytes())


def video(path: Path, rng: np.random.Generator) -> None:
    scene = picture(rng, 480, 240)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"}, width=320, height=240)
        for pan in range(rng.integers(40, 80)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, pan : pan + 320].copy())))
        container.mux(stream.encode())


def documents(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("etaoinshrdlué"), rng.integers(2, 10))) for _ in range(5000)], object)
    with (folder / "corpus.jsonl").open("w") as file:
        for number in range(count):
            text = " ".join(rng.choice(words, 1 + int(rng.lognormal(4.5, 0.8))))
            print(json.dumps({"id": number, "text": text, "source": "web"}), file=file)


def trials(folder: Path, count: int) -> None:
    """Simulated ones, which give every figure several panels."""
    studies = (
        simulated.study(dataset=dataset, **{"dataset.samples": 1000 * size})
        for size in itertools.count(1)
        for dataset in ("random", "cifar10", "coco")
    )
    simulated.save(folder, list(itertools.islice(itertools.chain.from_iterable(studies), count)), traces=True)


def one_loader(folder: Path, ranks: int) -> None:
    """The same for any number of ranks that it is projected to."""
    simulated.save(folder, simulated.trials(990, 1000, 1010), traces=True)


INPUTS = {
    "photographs": Input("folder", 500, partial(in_classes, photograph, "JPG")),
    "thumbnails": Input("folder", 5000, partial(in_classes, thumbnail, "jpg")),
    "documents": Input("text", 10_000, documents),
    "recordings": Input("audio", 500, partial(in_classes, recording, "wav")),
    "videos": Input("video", 30, partial(in_classes, video, "mp4")),
    "trials": Input(None, 1000, trials),
    "ranks": Input(None, 100, one_loader),
}
