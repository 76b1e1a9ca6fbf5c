"""Monkey-patching other libraries once the script imports them, and undoing it."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

AnyCallable = Callable[..., Any]
_ABSENT = object()


def process_config() -> dict[Any, Any]:
    """The dict that multiprocessing hands on to children, under fork and spawn alike. Empty before it is imported."""
    module = sys.modules.get("multiprocessing.process")
    return getattr(module and module.current_process(), "_config", {})


class Patches:
    """Attributes that have been replaced, with their originals."""

    def __init__(self) -> None:
        self._originals: dict[tuple[Any, str], Any] = {}

    def has(self, owner: Any, name: str) -> bool:
        return (owner, name) in self._originals

    def set(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._originals.setdefault((owner, name), original)

    def wrap(self, owner: Any, name: str, around: AnyCallable) -> None:
        """Calls go to `around(original, *args, **kwargs)`. Libraries that read the signature see the original's."""
        if self.has(owner, name):
            return
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, _Method(wrapper, original) if isinstance(owner, type) else wrapper)

    def wrap_builtin(self, owner: Any, name: str, around: AnyCallable) -> None:
        """Like `wrap`. Just as a built-in, the wrapper does not turn into a method when it is stored in a class."""
        self.set(owner, name, _Builtin(around, getattr(owner, name)))

    def wrap_class(self, owner: Any, name: str, before: AnyCallable) -> None:
        """Replaces a compiled class by a subclass that calls `before(args, kwargs)` for each new instance."""
        original = getattr(owner, name)

        def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            before(args, kwargs)
            return original.__new__(cls, *args, **kwargs)

        self.set(owner, name, _StandInType(name, (original,), {"__new__": new, "__module__": original.__module__}))

    def undo(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class _Method:
    """A wrapped method that pickles as its original, since dill and cloudpickle copy a script's classes by value."""

    def __init__(self, wrapper: AnyCallable, original: AnyCallable) -> None:
        self._wrapper, self.__wrapped__ = wrapper, original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._wrapper if instance is None else MethodType(self._wrapper, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)


class _Builtin:
    def __init__(self, around: AnyCallable, original: AnyCallable) -> None:
        self._around, self._original = around, original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _StandInType(type):
    """The metaclass of a subclass that replaces its base: instances of the base still pass `isinstance`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class ImportWatcher:
    """Calls back once a module has been imported, or at once if it already is. It never imports one itself."""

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
        try:  # the name is taken out meanwhile, so that asking all finders does not recurse into this one
            specs = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self._waiting[name] = callbacks  # the caller may only be checking that the package is installed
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
