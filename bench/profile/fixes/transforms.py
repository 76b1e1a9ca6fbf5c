"""Runs a Compose in parts: the transforms that are kept, those that follow, and the final conversion."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from loaderbench.profile.fixes.snapshot import steps_of

# Each of these maps a pixel's value to another, whatever its place and its neighbours.
_POINTWISE = {"ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ConvertImageDtype", "ToDtype", "Normalize"}
_MOST_OPEN = 64  # results of a Compose for one sample, beyond which the dataset must be retrying
_MOST_SPARES = 4
_running = threading.local()


class Unsuited(BaseException):
    """The dataset does not suit a fix. It is no Exception, so that the dataset's own `except` lets it through."""


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calls go to `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))
    try:
        yield
    finally:
        setattr(owner, name, original)


def pointwise_start(steps: Sequence[Any]) -> int:
    """Where the closing run of transforms begins that only convert and normalise."""
    kinds = [type(step).__name__ if type(step).__module__.startswith("torchvision.") else "" for step in steps]
    return max((number + 1 for number, kind in enumerate(kinds) if kind not in _POINTWISE), default=0)


class ComposeRunner:
    """Runs these Composes in this thread while one batch is made.

    Args:
        composes: The dataset's.
        kept_steps: While `cutting`, a Compose stops after so many transforms.
        uint8: Whether the final conversion is left for the whole batch.
    """

    def __init__(self, composes: Sequence[Any], kept_steps: int, uint8: bool) -> None:
        self.composes, self.cutting = composes, False
        self.open = 0  # stand-ins that the dataset was given and has not yet handed on
        self._kept_steps, self._uint8, self._is_inside = kept_steps, uint8, False

    @contextmanager
    def in_place(self, samples: int) -> Iterator[None]:
        """Raises `Unsuited` if the dataset does more with a Compose's result than to return it."""
        self._most_open, _running.runner = samples * _MOST_OPEN, self
        with ExitStack() as stack:
            stack.callback(delattr, _running, "runner")
            for cls in set(map(type, self.composes)):
                stack.enter_context(wrapped(cls, "forward" if "forward" in vars(cls) else "__call__", self._call))
            yield
        if self.open:
            raise Unsuited("the dataset works on what its Compose returns")

    def finish(self, number: int, value: Any, first: int | None = None) -> Any:
        """Runs a Compose from its `first` transform on, which by default is the first that is not kept."""
        steps = steps_of(self.composes[number])[self._kept_steps if first is None else first :]
        if not self._uint8:
            return self._run(steps, value)
        end = pointwise_start(steps)
        return _Unconverted(self, self._run(steps[:end], value), steps[end:])

    def _call(self, original: Callable[..., Any], compose: Any, *inputs: Any, **named: Any) -> Any:
        number = next((number for number, each in enumerate(self.composes) if each is compose), None)
        if number is None or self._is_inside or len(inputs) != 1 or getattr(_running, "runner", None) is not self:
            return original(compose, *inputs, **named)
        if self.open > self._most_open:
            raise Unsuited("the dataset works on what its Compose returns")
        if self.cutting:
            return Unfinished(self, number, self._run(steps_of(compose)[: self._kept_steps], inputs[0]))
        return self.finish(number, inputs[0], first=0)

    def _run(self, steps: Sequence[Any], value: Any) -> Any:
        self._is_inside = True
        try:
            for step in steps:
                value = step(value)
        finally:
            self._is_inside = False
        return value


class _StandIn:
    """Takes the place of a Compose's result within a sample."""

    def __init__(self, runner: ComposeRunner, value: Any) -> None:
        self.runner, self.value = runner, value
        runner.open += 1

    def __getattr__(self, name: str) -> Any:
        raise Unsuited("the dataset works on what its Compose returns")


class Unfinished(_StandIn):
    """What the kept transforms made. Unpickling it runs the others, so each use of a kept sample is augmented anew."""

    def __init__(self, runner: ComposeRunner, number: int, value: Any) -> None:
        super().__init__(runner, value)
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        self.runner.open -= 1
        return _finish, (self.number, self.value)


def _finish(number: int, value: Any) -> Any:
    return _running.runner.finish(number, value)


class _Unconverted(_StandIn):
    """A picture that still lacks its last transforms, which make it four times as large."""

    def __init__(self, runner: ComposeRunner, value: Any, steps: Sequence[Any]) -> None:
        super().__init__(runner, value)
        self.steps = steps


class _UnconvertedBatch:
    """Unpickling it converts it, so only a quarter of the bytes pass from the worker to the script."""

    def __init__(self, pixels: torch.Tensor, table: Any) -> None:
        self._parts = pixels, table

    def __reduce__(self) -> tuple[Any, ...]:
        return _converted, self._parts


def _collate_pictures(pictures: Sequence[_Unconverted], **_: Any) -> Any:
    runner, steps, first = pictures[0].runner, pictures[0].steps, pictures[0].value
    runner.open -= len(pictures)
    planes = [
        _planes(each.value) if each.steps == steps and type(each.value) is type(first) else None for each in pictures
    ]
    if all(each is not None for each in planes):
        # The script's own transforms convert each of the 256 values once, so the result is the same bit for bit.
        table = runner._run(steps, _ramp(first)).as_subclass(torch.Tensor)[:, 0]
        if table.dtype == torch.float32:
            return _UnconvertedBatch(default_collate(planes), table.numpy())
    return default_collate([runner._run(each.steps, each.value) for each in pictures])


def _planes(picture: Any) -> torch.Tensor | None:
    """Channels by height by width, if it has a byte for each value."""
    if isinstance(picture, torch.Tensor):
        return picture.as_subclass(torch.Tensor) if picture.dtype == torch.uint8 and picture.ndim == 3 else None
    if getattr(picture, "mode", None) not in ("RGB", "L"):
        return None
    data = bytearray().join(picture.tobytes("raw", band) for band in picture.mode)
    return torch.frombuffer(data, dtype=torch.uint8).view(-1, picture.height, picture.width)


def _ramp(like: Any) -> Any:
    """A picture of the same kind, whose one row has the values from 0 to 255."""
    if isinstance(like, torch.Tensor):
        return torch.arange(256, dtype=torch.uint8).repeat(len(like), 1, 1).as_subclass(type(like))
    return sys.modules["PIL.Image"].frombytes("L", (256, 1), bytes(range(256))).convert(like.mode)


def _converted(pixels: torch.Tensor, table: Any) -> torch.Tensor:
    """With NumPy, since torch's threads would compete with the workers for the cores."""
    batch = _spare_batch(pixels.shape)
    for source, target in zip(pixels.numpy(), batch, strict=True):
        for channel, values in enumerate(table):
            np.take(values, source[channel], out=target[channel], mode="wrap")
    return torch.from_numpy(batch)


def _spare_batch(shape: torch.Size) -> Any:
    """An array that no tensor uses any more, or a new one. Clearing new pages takes longer than the conversion."""
    spares = vars(_running).setdefault("spares", deque(maxlen=_MOST_SPARES))
    for number in range(len(spares)):
        if spares[number].shape == shape and sys.getrefcount(spares[number]) == 2:  # the deque's, and this call's
            return spares[number]
    spares.append(torch.empty(shape, dtype=torch.float32, device="cpu").numpy())
    return spares[-1]


default_collate_fn_map[_Unconverted] = _collate_pictures
