"""Writing out what a stopped process holds back from its files, as the script's own exit would have."""

import gc
import io
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from loaderbench.profile.recorder import descriptors

# What holds data back from its file, the outermost first. Formats with an index or a trailer have to be closed.
_BUFFERS = (
    ("logging.handlers", "BufferingHandler", "flush"),
    ("lightning.fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
    ("lightning_fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
    ("pyarrow.parquet", "ParquetWriter", "close"),
    ("pyarrow.ipc", "RecordBatchFileWriter", "close"),
    ("pyarrow.ipc", "RecordBatchStreamWriter", "close"),
    ("cv2", "VideoWriter", "release"),
    ("h5py", "File", "flush"),
    ("_io", "TextIOWrapper", "flush"),
    ("tarfile", "TarFile", "close"),
    ("zipfile", "ZipFile", "close"),
    ("gzip", "GzipFile", "close"),
    ("bz2", "BZ2File", "close"),
    ("lzma", "LZMAFile", "close"),
    ("_io", "BufferedWriter", "flush"),
    ("_io", "BufferedRandom", "flush"),
)


def flush(opened: set[str], keep_open: set[str]) -> None:
    """Flushes the standard streams, and every buffer of a known kind.

    Args:
        opened: The files that this process opened to write them. A forked one also has copies of its parent's
            buffers, which must not be written twice.
        keep_open: Those of them that a thread is still writing.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    own = {file.descriptor: file.path for file in descriptors.open_files() if file.path in opened}
    is_child = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)() is not None
    if is_child and not own:
        return  # going over a worker's objects would copy all its parent's pages
    gc.unfreeze()
    by_type: defaultdict[type, list[Any]] = defaultdict(list)
    for each in gc.get_objects():
        by_type[type(each)].append(each)
    for module, name, method in _BUFFERS:
        base = getattr(sys.modules.get(module), name, None)
        for buffer in [each for cls, some in by_type.items() if base in type.mro(cls) for each in some]:
            with suppress(Exception):  # closed already
                path = own.get(_descriptor(buffer))
                if (path or not is_child) and (method != "close" or (_is_written(buffer) and path not in keep_open)):
                    getattr(buffer, method)()


def _descriptor(buffer: Any) -> int:
    """Of a file object, or of the one beneath a zip or tar file."""
    file: Any = buffer if isinstance(buffer, io.IOBase) else vars(buffer).get("fp") or vars(buffer).get("fileobj")
    return int(file.fileno()) if hasattr(file, "fileno") else -1


def _is_written(archive: Any) -> bool:
    """The dataset's archives stay open, for the race."""
    return bool(archive.writable() if isinstance(archive, io.IOBase) else getattr(archive, "mode", "w") != "r")
