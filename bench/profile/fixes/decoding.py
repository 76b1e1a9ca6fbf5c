"""Fixes to the decoding of files. They work within any dataset, since a file decodes alike whoever asks."""

import hashlib
import importlib
import io
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch

from loaderbench.profile.fixes.plan import FILES, Fixes
from loaderbench.profile.fixes.snapshot import is_own_module
from loaderbench.profile.fixes.store import Store, frozen
from loaderbench.profile.fixes.transforms import wrapped

# Each takes a file or its bytes first, and its result depends on nothing but its arguments.
_READERS = (
    *("cv2:imread", "cv2:imdecode", "torchvision:io.read_image", "torchvision:io.decode_image"),
    *("soundfile:read", "numpy:loadtxt", "pandas:read_csv"),
)
_PLAIN = (int, float, str, Enum, type, np.dtype, type(None))
_SETTLED_S = 2  # a newer file may be written again within one tick of its clock


@contextmanager
def mended_decoders(fixes: Fixes, store: Store | None) -> Iterator[None]:
    """The fixes hold within the block."""
    wrappers: list[tuple[str, Callable[..., Any]]] = []
    if fixes.fast_decoder:
        wrappers.append(("PIL.ImageFile:ImageFile.load", _with_simplejpeg))
    if fixes.reduced_size:
        wrappers.append(("PIL.Image:open", partial(_open_reduced, fixes.reduced_size, threading.get_ident())))
    if fixes.keep == FILES and store and not store.is_dropped:
        wrappers += [(name, partial(_read_kept, store, name)) for name in _READERS]
        wrappers.append(("numpy:lib.npyio.NpzFile.__getitem__", partial(_kept_array, store)))
        wrappers.append(("PIL.ImageFile:ImageFile.load", partial(_kept_pixels, store)))
    with ExitStack() as stack:
        for target, around in wrappers:
            for owner, name in _places(target) if re.split(r"[.:]", target)[0] in sys.modules else ():
                stack.enter_context(wrapped(owner, name, around))
        yield


@cache
def _places(target: str) -> list[tuple[Any, str]]:
    """Where "module:Class.function" is defined, and where the script has imported it by name."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    try:
        owner = reduce(getattr, owners, importlib.import_module(module))
        function = getattr(owner, name)
    except AttributeError:  # another version of the library
        return []
    own = filter(is_own_module, list(sys.modules.values()))
    return [(owner, name), *((each, alias) for each in own for alias, it in vars(each).items() if it is function)]


def _identity(source: Any) -> str | None:
    """What tells this file, or these bytes, from all others. None if that is not certain."""
    source = source.numpy() if type(source) is torch.Tensor else source
    if type(source) in (io.BytesIO, np.ndarray):
        return hashlib.sha256(source.getvalue() if type(source) is io.BytesIO else source.tobytes()).hexdigest()
    is_open = type(source) is io.BufferedReader and type(source.raw) is io.FileIO
    if is_open or isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):
            status = os.stat(source.fileno() if is_open else source)  # noqa: PTH116
            if status.st_size and status.st_mtime < time.time() - _SETTLED_S:
                name = source.name if is_open else os.fspath(source)
                return repr((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return None


def _remembered(store: Store, key: str, decode: Callable[[], Any]) -> Any:
    if kept := store.get(key):
        store.check(lambda: frozen(decode()) == kept, "a file decodes to something else than before")
        if not store.is_dropped:
            return pickle.loads(kept)
    result = decode()
    if not store.is_full:
        with suppress(TypeError, pickle.PicklingError):  # a reader of chunks
            store.put(key, frozen(result))
    return result


def _read_kept(store: Store, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Not for an open file, whose position the caller may rely on."""
    source, *options = args or [None]
    is_plain = _is_plain([*options, *kwargs.values()])
    if not is_plain or isinstance(source, io.IOBase) or not (identity := _identity(source)):
        return original(*args, **kwargs)
    return _remembered(store, repr((name, identity, options, kwargs)), partial(original, *args, **kwargs))


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all about it."""
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)


def _kept_array(store: Store, original: Callable[..., Any], archive: Any, name: str) -> Any:
    if not (identity := archive.zip and _identity(archive.zip.fp)):
        return original(archive, name)
    return _remembered(store, repr((identity, name)), partial(original, archive, name))


def _kept_pixels(store: Store, original: Callable[..., Any], image: Any) -> Any:
    """The image is opened as always, and only its pixels come from the store."""
    is_plain = image.tile and image.format in ("JPEG", "PNG") and not getattr(image, "is_animated", False)
    if not (identity := is_plain and _identity(image.fp)):
        return original(image)

    def decode() -> tuple[bytes, dict[str, Any]]:
        original(image)
        return image.tobytes(), image.info  # a PNG's info grows as it is decoded

    pixels, info = _remembered(store, repr((identity, image.mode, image.size, image.decoderconfig)), decode)
    if image.tile:
        _fill(image, pixels, image.mode)
        image.info.update(info)
    return original(image)


def _with_simplejpeg(original: Callable[..., Any], image: Any) -> Any:
    """It has Pillow's libjpeg-turbo beneath it. What it does not read strictly is left to Pillow."""
    if image.tile and (image.format, image.mode) == ("JPEG", "RGB") and not image.decoderconfig:
        with suppress(ValueError):
            if sys.modules["PIL.JpegImagePlugin"].get_sampling(image) >= 0:
                image.fp.seek(0)
                _fill(image, importlib.import_module("simplejpeg").decode_jpeg(image.fp.read(), "RGBX").data, "RGBX")
    return original(image)


def _fill(image: Any, pixels: Any, layout: str) -> None:
    """Leaves the image as loading it would."""
    image.load_prepare()
    image.frombytes(pixels, "raw", layout)
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.tile, image.fp, image.readonly = [], None, 0


def _open_reduced(size: int, thread: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    image = original(*args, **kwargs)
    if threading.get_ident() == thread:
        image.draft(None, (size, size))  # only a JPEG heeds this
    return image
