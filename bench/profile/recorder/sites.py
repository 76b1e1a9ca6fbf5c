"""Which line a sampled stack is charged to, and which library functions run beneath that line."""

import os
import sys

from loaderbench.profile.recorder import stacks
from loaderbench.profile.recorder.channel import BLOCKING_CALLS, Kind, Role, Site
from loaderbench.profile.recorder.stacks import Stack

_PLUMBING = ("torch", "torchdata", "accelerate", "tqdm", *sys.stdlib_module_names)
_DISPATCHERS = ("_call_impl", ".Compose.__call__", ".Compose.forward")  # these only pass the call on
_RARE = 3  # samples


def site_of(stack: Stack, role: Role, kind: Kind, key: str = "", stage: str = "") -> Site | None:
    """The innermost line of the user's own in these frames, or else that of an installed dataset.

    None while a module is being imported, which a job pays for once.
    """
    if not stack or stacks.is_importing(stack):
        return None
    stack = stacks.without_entered(stack)
    top, index = stack[-1], stacks.innermost_own(stack)
    if index is None:
        file = next((each.function.file for each in stack if each.function.package not in _PLUMBING), None)
        index = max((number for number, each in enumerate(stack) if each.function.file == file), default=None)
    # Reading the bytecode of every rare function of a library such as pandas would slow the loader down.
    top.function.samples += 1
    is_read = top.function.is_users or top.function.samples > _RARE or kind != Kind.CPU
    callee = top.callee if is_read else ""
    is_named = "." in callee or callee in BLOCKING_CALLS or top.function.is_users
    leaf = callee if is_named else top.function.full_name
    site = Site(role, key, leaf=leaf, entry=leaf, stage=stage, kind=kind)
    site = site._replace(is_handover=stacks.is_handover(top, kind == Kind.CPU))
    if index is None:
        return site
    function, beneath = stack[index].function, stack[index + 1 :]
    called = next((each for each, _ in beneath if not each.full_name.endswith(_DISPATCHERS)), None)
    return site._replace(
        file=function.file if function.file.startswith("<") else os.path.abspath(function.file),  # noqa: PTH100
        line=stack[index].line,
        function=function.name,
        entry=called.full_name if called else leaf,
    )
