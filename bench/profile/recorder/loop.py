"""What the training loop does between its backward passes: it waits for data, runs the model, or does other work.

The loop is known by the stacks of its backward passes. A sampled stack leaves those at some frame, and what that frame
is doing decides the sample's role. Samples are held back until their step has ended, since it may prove to be a pause.
"""

import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from loaderbench.profile.recorder import inspection, stacks
from loaderbench.profile.recorder.channel import Kind, LoopTimes, Role, Site, SiteSums, add_samples
from loaderbench.profile.recorder.sites import site_of
from loaderbench.profile.recorder.stacks import Frame, Function, Stack

_WARM_UP_PASSES, _ONE_OFFS = 3, 2  # the first two long steps are taken for compiling, or for the optimiser's start
_LONG, _LEAST_LONG_S = 20, 0.25
_MOST_PENDING, _MOST_MARKS = 1000, 120

_MODEL_MODULES = (
    *("torch.nn.modules", "torch.nn.parallel", "torch.optim", "torch.autograd", "torch.distributed", "torch.amp"),
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch.cuda", "torch.jit", "torch.nn.utils.clip_grad"),
    *("accelerate", "deepspeed", "apex", "bitsandbytes", "triton", "lightning", "pytorch_lightning", "timm.optim"),
)
_TRANSFORM_MODULES = ("torchvision.transforms", "torchaudio.transforms", "kornia.augmentation")
_TORCHS_OTHER_WORK = ("torch.utils.tensorboard", "torch.serialization", "torch._tensor_str", "torch.utils.data")
_COPIES = ("to", "cuda", "pin_memory")
_TO_HOST = ("cpu", "numpy", "tolist")
_DEVICE_WAITS = (*_TO_HOST, "item", "synchronize", "float", "int", "bool", "print", "format", "str", "array", "asarray")
_HANDOVERS = ("Queue.get", "Future.result", "ApplyResult.get", "_ConnectionBase.recv")
# Where the bytecode cannot tell a model from other work, the names of the user's functions do.
MODEL_NAMES = re.compile(r"forward|step|model|loss|train|comput|gpu|device|optim|updat|busy|spin|burn|simul", re.I)
DATA_NAMES = re.compile(r"batch|load|fetch|prep|augment|token|transform|collate|resize|decode|(^|_)log(_|$)", re.I)
_PAUSE_NAMES = re.compile(r"(^|_)(val|valid|validat\w+|eval|evaluat\w+|test|estimate_loss|checkpoint)(_|$)", re.I)


class TrainingLoop:
    """The loop's thread calls `before_backward` and `interrupt`, and the sampler's calls `sample`."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.times = LoopTimes()
        self._long_steps, self._usual_s = 0, 0.0
        self._backward_at: dict[Function, dict[int, int]] = {}  # for each function, lines and their offsets
        self._callers: set[Function] = set()  # the user's innermost functions in those stacks
        self._pending: SiteSums = {}
        self._fetch_places: set[str] = set()  # that were seen in steps without a pause
        self._waited_s, self._steps_per_mark = 0.0, 1
        self._finished: deque[tuple[SiteSums, Role | None]] = deque(maxlen=1000)  # and what excuses their work
        self._validated = self._saved = self._saved_before = False
        self._backward_end: Any = None  # a CUDA event
        self._was_device_idle = False  # as the batch arrived

    # In the loop's thread

    def before_backward(self) -> None:
        now, times = time.monotonic(), self.times
        times.passes += 1
        if times.passes <= 16 or times.passes % (13 if times.passes < 64 else 61) == 0:
            self._note_stack()
        pending, self._pending, step_s, times.ended = self._pending, {}, now - times.ended, now
        is_long = step_s > max(_LONG * self._usual_s, _LEAST_LONG_S) and times.steps > 0
        is_pause = self._validated or (self._saved and not self._saved_before)
        self._saved_before, self._validated, self._saved = self._saved, False, False
        if times.passes <= _WARM_UP_PASSES:
            times.marks, times.rank = [(now, self._waited_s)], inspection.rank()
            return
        self._long_steps += is_long and not is_pause
        self._usual_s += 0 if is_long else (step_s - self._usual_s) / min(times.steps + 1, 16)
        times.steps += 1
        if times.steps % self._steps_per_mark == 0:
            times.marks.append((now, self._waited_s))
            if len(times.marks) > _MOST_MARKS:
                times.marks, self._steps_per_mark = times.marks[::2], 2 * self._steps_per_mark
        if is_pause or (is_long and self._long_steps <= _ONE_OFFS):
            self._finished.append((pending, Role.PAUSE))
        elif pending:
            # If the GPU has not even finished the last backward pass, the host's work has cost it nothing.
            is_hidden = self._backward_end is not None and not self._backward_end.query()
            self._finished.append((pending, Role.DEVICE if is_hidden else None))

    def after_backward(self, stream: Any) -> None:
        """Only on a GPU. The sampler's thread must make no CUDA call, as that would break the capture of a graph."""
        self.times.on_gpu, self._was_device_idle = True, False
        self._backward_end = sys.modules["torch"].cuda.Event(enable_timing=False)
        self._backward_end.record(stream)

    def batch_arrived(self) -> None:
        if self._backward_end is not None and threading.get_ident() == self.thread:
            self._was_device_idle = self._backward_end.query()

    def interrupt(self, is_save: bool) -> None:
        if threading.get_ident() == self.thread:
            self._saved, self._validated = self._saved or is_save, self._validated or not is_save

    def _note_stack(self) -> None:
        self.thread, stack = threading.get_ident(), stacks.without_ours(stacks.copy_stack(sys._getframe()))
        for frame in stack if len(self._backward_at) < _MOST_PENDING else ():
            lines = self._backward_at.get(frame.function, {})
            self._backward_at[frame.function] = lines | {
                frame.line: frame.offset
            }  # anew, as the sampler may be reading
        if (index := stacks.innermost_own(stack)) is not None and len(self._callers) < _MOST_PENDING:
            self._callers.add(stack[index].function)

    # In the sampler's thread

    def sample(self, stack: Stack, is_metered: bool, kind: Callable[[], Kind], seconds: float) -> bool:
        """Returns whether the sample is of more than the model. `is_metered` says that a loader's meter is running."""
        if not stack:
            return False
        depth = self._last_shared(stack)
        role = Role.METERED if is_metered else self._role(stack[depth], stack[depth + 1 :])
        is_blamed = role in (Role.WAIT, Role.STEP)
        site = (site_of(stack[depth:], role, kind()) if is_blamed else Site(role)) or Site(Role.PAUSE)
        sites = [site._replace(fetched_at=_place(stack[: depth + 1])) if role == Role.WAIT else site]
        if role == Role.STEP and (called := _first_called(stack[depth + 1 :])):
            sites.append(Site(Role.FUNCTION, file=called.file, function=called.name))
        for each in sites:
            if each in self._pending or len(self._pending) < _MOST_PENDING:
                add_samples(self._pending, each, seconds)
        self._waited_s += seconds * (role in (Role.WAIT, Role.METERED))
        return is_blamed

    def take_finished(self) -> Iterator[tuple[Site, float, int]]:
        while self._finished:
            sites, excuse = self._finished.popleft()
            for site, sums in sites.items():
                if not excuse and len(self._fetch_places) < _MOST_PENDING:
                    self._fetch_places.add(site.fetched_at)
                # The wait for an epoch's first batch often shares its step with the validation before it.
                if not excuse or (excuse == Role.PAUSE and site.fetched_at and site.fetched_at in self._fetch_places):
                    yield site, *sums
                elif site.role != Role.FUNCTION:
                    yield Site(excuse), *sums

    def _last_shared(self, stack: Stack) -> int:
        """The depth of the innermost frame that is in a backward pass's stack too."""
        depth, known = 0, self._backward_at
        while stack[depth + 1 : depth + 2] and stack[depth + 1].function in known:
            if stack[depth].line not in known.get(stack[depth].function, ()):
                break
            depth += 1
        return depth

    def _role(self, frame: Frame, beneath: Stack) -> Role:
        """`frame` is the last that a backward pass shares, and `beneath` is what it has called."""
        if frame.function not in self._backward_at:
            return Role.PAUSE
        frames = [frame, *beneath]
        own = [each.function for each in beneath if each.function.is_users]
        if own and _PAUSE_NAMES.search(own[0].code.co_name):
            return Role.PAUSE
        if self.times.on_gpu and self._waits_for_device(frames):
            return Role.DEVICE
        model = next((n for n in range(1, len(frames)) if _is_model(frames[n:])), None)
        if self._fetches(frame, frames[:model]):
            return Role.WAIT
        if model is not None or (index := stacks.innermost_own(frames)) is None:
            return Role.MODEL
        return Role.STEP if self._is_other_work(frame, own, frames[index:]) else Role.MODEL

    def _fetches(self, frame: Frame, frames: Stack) -> bool:
        """Whether the loop is asking for its next batch: in the header of its `for`, in a `next`, or at a queue."""
        if any(each.function.package == "tqdm" and each.function.code.co_name == "update" for each in frames):
            return False
        if frame.opname in ("FOR_ITER", "GET_ITER"):
            function = frame.function
            following = function.instructions[function.index(frame.offset) :]
            loop = next((each for each in following if each.opname == "FOR_ITER"), None)
            if loop and any(loop.offset < offset < loop.argval for offset in self._backward_at[function].values()):
                return True
        own = frames[: (stacks.innermost_own(frames) or 0) + 1]
        is_next = any(each.callee == "next" for each in own) or any(
            each.function.code.co_name == "__next__" for each in frames[1 : len(own) + 1]
        )
        return is_next or any(each.function.name.endswith(_HANDOVERS) for each in frames[len(own) : len(own) + 1])

    def _waits_for_device(self, frames: Stack) -> bool:
        top = frames[-1]
        name = top.callee.rpartition(".")[2]
        if name in _COPIES:  # a blocking copy first waits for the work that is queued
            return not self._was_device_idle
        return name in _DEVICE_WAITS or any(each.function.module.startswith("torch._tensor") for each in frames[-8:])

    def _is_other_work(self, frame: Frame, called: list[Function], frames: Stack) -> bool:
        """`called` are the user's functions that `frame` has called, and `frames` begins with the innermost."""
        line, *library = frames
        names = [each.code.co_name for each in called]
        is_data = any(DATA_NAMES.search(name) and not MODEL_NAMES.search(name) for name in names)
        is_data &= not self.times.on_gpu  # where any of torch's operations may wait for the device
        if library:
            function = library[0].function
            is_torch = function.package in ("torch", "einops") and not function.module.startswith(_TORCHS_OTHER_WORK)
            return (
                is_data or not is_torch or any(each.function.module.startswith(_TRANSFORM_MODULES) for each in library)
            )
        package, _, name = line.callee.rpartition(".")
        if name in _COPIES + _TO_HOST:
            return True
        if _is_torchs(line):
            return is_data
        # In a function that is the model, a sleep or a plain loop stands for the model's own work.
        is_model = all(map(MODEL_NAMES.search, names)) if called else frame.function in self._callers
        is_bare = package == "time" or (not package and name in ("", "sum", "range", "min", "max", "len"))
        return not (is_model and is_bare)


def _is_model(frames: Stack) -> bool:
    """Whether the first of these frames calls a module, the optimiser or the like. Transforms are modules too."""
    if not frames[0].function.module.startswith(_MODEL_MODULES):
        return False
    called = next((each.function for each in frames if each.function.module != "torch.nn.modules.module"), None)
    return not (called and called.module.startswith(_TRANSFORM_MODULES))


def _is_torchs(frame: Frame) -> bool:
    """Whether this innermost frame is probably in torch's arithmetic. The type of a local is not looked at."""
    package, _, name = frame.callee.rpartition(".")
    if package:
        return package.partition(".")[0] == "torch"
    if not {"np", "numpy"}.isdisjoint(frame.function.code.co_names):
        return False
    is_method = name not in ("split", "sort", "sum", "min", "max") and hasattr(sys.modules["torch"].Tensor, name)
    return is_method or frame.opname.startswith(("BINARY", "INPLACE", "UNARY", "COMPARE", "STORE_SUBSCR"))


def _first_called(frames: Stack) -> Function | None:
    """The outermost function of the user's that has a name."""
    return next((each for each, _ in frames if each.is_users and each.code.co_name.isidentifier()), None)


def _place(frames: Stack) -> str:
    """FILE:LINE of the last frame, or of the user's last one if that is a framework's."""
    index = stacks.innermost_own(frames)
    frame = frames[-1 if index is None else index]
    return inspection.place(frame.function.file, frame.line)


def called_in_loops(stack: Stack) -> Iterator[Site]:
    """For a script without backward passes: the innermost function of the user's that one of its loops has called."""
    if stacks.is_importing(stack):
        return
    yield Site(Role.UNKNOWN)
    for depth in reversed(range(len(stack) - 1)):
        (caller, offset), called = stack[depth], stack[depth + 1].function
        if caller.is_users and _first_called([stack[depth + 1]]) and _is_in_loop(caller, offset):
            yield Site(Role.CALLED_IN_LOOP, file=called.file, function=called.name)
            return


def _is_in_loop(function: Function, offset: int) -> bool:
    return any("JUMP" in each.opname and each.argval <= offset < each.offset for each in function.instructions)
