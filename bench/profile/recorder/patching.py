"""Changing other libraries' classes without importing them, and changing them back."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

Function = Callable[..., Any]
_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._originals: dict[tuple[Any, str], Any] = {}

    def has(self, owner: Any, name: str) -> bool:
        return (owner, name) in self._originals

    def set(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._originals.setdefault((owner, name), original)

    def wrap(self, owner: Any, name: str, around: Function) -> None:
        """`around` is given the original and its arguments. Libraries that read the signature see the original's."""
        if self.has(owner, name):
            return
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, _Method(wrapper, original) if isinstance(owner, type) else wrapper)

    def wrap_builtin(self, owner: Any, name: str, around: Function) -> None:
        """Like the built-in function, the wrapper does not become a method where a class holds it."""
        self.set(owner, name, _Builtin(around, getattr(owner, name)))

    def wrap_class(self, owner: Any, name: str, before: Function) -> None:
        """`before` is given the arguments of each new instance of a compiled class."""
        original = getattr(owner, name)

        def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            before(args, kwargs)
            return original.__new__(cls, *args, **kwargs)

        self.set(owner, name, _Like(name, (original,), {"__new__": new, "__module__": original.__module__}))

    def undo(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class _Method:
    """A wrapper in a class. dill and cloudpickle copy a script's own classes, and must get the original instead."""

    def __init__(self, wrapper: Function, original: Function) -> None:
        self._wrapper, self.__wrapped__ = wrapper, original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._wrapper if instance is None else MethodType(self._wrapper, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


class _Builtin:
    def __init__(self, around: Function, original: Function) -> None:
        self._around, self._original = around, original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Like(type):
    """Of a subclass that stands in for its base."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class ImportWatcher:
    """Calls back once a module has been imported, be that earlier or later."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        sys.meta_path.insert(0, self)

    def when_imported(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(callback)

    def close(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (callbacks := self._waiting.pop(name, None)):
            return None
        try:  # with the name taken out, a finder that asks all the others does not come back here
            specs = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self._waiting[name] = callbacks  # a spec is also asked for to see whether a package is there
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, callbacks)
        return spec  # type: ignore[no-any-return]


class _NotifyingLoader:
    def __init__(self, loader: Any, callbacks: list[Callable[[ModuleType], None]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback(module)
