"""Counts what the making of one batch reads and decodes, and which native threads it uses."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from numbers import Number
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import file_ops
from loaderbench.profile.recorder.channel import BatchFacts
from loaderbench.profile.recorder.patching import AnyCallable, Patches
from loaderbench.timing import counting

# They are wrapped for this one batch, and only to count their results.
_DECODERS = (
    ("PIL.ImageFile", "ImageFile.load"),
    ("numpy.lib.format", "read_array"),
    ("cv2", "imread"),
    ("cv2", "imdecode"),
    ("soundfile", "SoundFile.read"),
)
_NOT_DATA = ("/proc/", "/sys/", "/dev/")


class BatchProbe:
    is_running = False  # the wrappers serve all threads, so there is one probe at a time

    def __init__(self, dataset: Any) -> None:
        self._facts, self._patches, self._thread = BatchFacts(_class_name(dataset)), Patches(), threading.get_ident()
        for name, path in _DECODERS:
            *owners, attribute = path.split(".")
            with suppress(AttributeError, KeyError):  # not imported, or another version
                owner = reduce(getattr, owners, sys.modules[name])
                self._patches.wrap(owner, attribute, partial(self._decode, name.partition(".")[0]))
        self._began, self._threads_s, self._read = time.monotonic(), _native_threads_s(), _bytes_read()
        file_ops.on_open.append(self._opened)

    @classmethod
    def start(cls, fetcher: Any) -> "BatchProbe | None":
        if cls.is_running:
            return None
        cls.is_running = True
        return cls(fetcher.dataset)

    def stop(self, samples: int, batch: Any) -> BatchFacts | None:
        """`samples` is 0 if the dataset yields whole batches."""
        facts, read = self._facts, _bytes_read()
        file_ops.on_open.remove(self._opened)
        self._patches.undo()
        BatchProbe.is_running = False
        if batch is None:
            return None
        facts.samples = samples
        facts.read_bytes = None if read is None or self._read is None else read[0] - sum(self._read)
        least_s = 0.02 * (time.monotonic() - self._began)
        ran = (seconds - self._threads_s.get(thread, 0) for thread, seconds in _native_threads_s().items())
        facts.native_threads = sum(seconds > least_s for seconds in ran)
        with suppress(Exception):  # no size is better than that of the labels alone
            for array in list(_arrays(batch)):
                facts.batch_values += array.nbytes // array.itemsize
                facts.batch_bytes += array.nbytes
                facts.float64_bytes += array.nbytes * str(array.dtype).endswith("float64")
        return facts

    def _opened(self, path: Any) -> None:
        if threading.get_ident() == self._thread and isinstance(path, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
            if not (name.startswith(_NOT_DATA) and "/shm/" not in name) and not name.endswith((".py", ".pyc")):
                self._facts.files += 1
                self._facts.folder = name.rpartition(os.sep)[0]

    def _decode(self, library: str, original: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        has_pixels_to_read = library == "PIL" and bool(
            getattr(args[0], "tile", None)
        )  # `load` is called again and again
        result = original(*args, **kwargs)
        with suppress(Exception):  # such as None, for a file that OpenCV cannot read
            if library in ("cv2", "soundfile"):  # they open their files in C
                self._opened(getattr(args[0], "name", None) if library == "soundfile" else args[0])
            if threading.get_ident() == self._thread and (library != "PIL" or has_pixels_to_read):
                values, itemsize = _size_of_image(args[0]) if library == "PIL" else (result.size, result.itemsize)
                self._facts.decoder = library
                self._facts.decoded_values += values
                self._facts.decoded_bytes += values * itemsize
        return result


def _arrays(value: Any) -> Iterator[Any]:
    """All of a batch's arrays. Raises TypeError at an object that may hide one, such as a Pillow image."""
    if hasattr(type(value), "nbytes") and hasattr(type(value), "itemsize"):
        yield value
    elif parts := value if counting.is_sequence(value) else counting.parts_of(value).values():
        if not set(map(type, parts)) <= {int, float, str}:  # a list may hold a million tokens
            for part in parts:
                yield from _arrays(part)
    elif not isinstance(value, str | bytes | Number | os.PathLike | list | tuple | dict | None):
        raise TypeError(type(value))


def _size_of_image(image: Any) -> tuple[int, int]:
    """The number of its values, and the bytes of each."""
    itemsize = 2 if "16" in image.mode else 4 if image.mode in ("I", "F") else 1
    return image.width * image.height * len(image.getbands()), itemsize


def _class_name(dataset: Any) -> str:
    """Of the dataset within any `Subset`."""
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    return _class_name(inner) if type(dataset).__name__ == "Subset" else type(dataset).__name__


def _bytes_read() -> tuple[int, int] | None:
    """By this thread so far, and by this reading itself."""
    with suppress(OSError):  # not Linux
        text = Path("/proc/thread-self/io").read_bytes()
        return int(text.split()[1]), len(text)
    return None


def _native_threads_s() -> dict[int, float]:
    """The CPU time of each thread that runs no Python."""
    known, seconds = {os.getpid(), *python_threads, *(each.native_id for each in threading.enumerate())}, {}
    with suppress(OSError):  # not Linux, or a thread has ended
        for task in Path("/proc/self/task").iterdir():
            if int(task.name) not in known:
                seconds[int(task.name)] = int((task / "schedstat").read_bytes().split()[0]) / 1e9
    return seconds


python_threads: set[int] = set()  # the kernel's ids of the recorder's own, which `threading` does not list
