"""What a process does to files: which it has open, and each change that it is about to make.

Changes are seen through Python's audit events, and by wrapping the common writers that open their files in C.
"""

# This runs within every `open`, and `os.path` is several times as quick as `pathlib`.
# ruff: noqa: PTH112, PTH113, PTH115, PTH118, PTH119, PTH123, PTH208

import fcntl
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from loaderbench.profile.recorder import inspection
from loaderbench.profile.recorder.channel import Control, Flag
from loaderbench.profile.recorder.patching import AnyCallable, Patches

# Open files. Only Linux lists them.

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    inode: int
    flags: int

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    def position(self) -> int | None:
        """None once the file has been closed."""
        with suppress(OSError):
            if os.fstat(self.descriptor).st_ino == self.inode:
                return os.lseek(self.descriptor, 0, os.SEEK_CUR)
        return None

    def reopen(self, path: str, flags: int) -> None:
        """Points the descriptor at a new handle of `path`, at the same position, which no other process shares."""
        position, new = self.position() or 0, os.open(path, flags)
        os.lseek(new, position, os.SEEK_SET)
        os.dup2(new, self.descriptor, os.get_inheritable(self.descriptor))
        os.close(new)


def open_files() -> list[OpenFile]:
    """Regular files, without the standard streams and without unlinked files such as torch's shared tensors."""
    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with suppress(OSError):  # closed in the meantime
            status = os.fstat(descriptor)
            if descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink:
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                found.append(OpenFile(descriptor, _path_of(descriptor), status.st_ino, flags))
    return found


def open_for_writing() -> set[str]:
    return {file.path for file in open_files() if file.access != os.O_RDONLY}


def _path_of(descriptor: int) -> str:
    return os.readlink(f"{_DESCRIPTORS}/{descriptor}")


class MemoryMap(NamedTuple):
    address: int
    length: int
    offset: int
    inode: int
    path: str


def memory_maps(pid: int | str, containing: str) -> Iterator[MemoryMap]:
    """The mappings whose line in /proc/PID/maps has that text. psutil gives neither their offsets nor their inodes."""
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
        for line in os.fsdecode(file.read()).split("\n"):
            if containing in line:
                span, _, offset, _, inode, *path = line.split(None, 5)
                begin, end = (int(address, 16) for address in span.split("-"))
                yield MemoryMap(begin, end - begin, int(offset, 16), int(inode), "".join(path))


def writable_maps() -> list[MemoryMap]:
    """The files that this process has mapped so that writing to memory changes them."""
    return [each for each in memory_maps("self", " rw-s ") if os.path.isfile(each.path)]


# Changes to files

# The verbs of a FileOp. Those that reach the user complete "The script was about to …".
OVERWRITE, EDIT, APPEND, CREATE = "overwrite", "write into", "append to", "create"
DELETE, MOVE, REPLACE = "delete", "move", "replace"  # a move replaces its target
UPLOAD = "change"  # an object in a bucket
RUN = "run"  # another program, which may do anything
SHARE = "share"  # create a segment of shared memory
FILL = "fill"  # write files of unknown names into a folder


class FileOp(NamedTuple):
    verb: str
    path: str  # as the script spelled it
    target: str = ""  # of a move

    @property
    def is_save(self) -> bool:
        """Whether it is slow enough, like a checkpoint and unlike a log, to make its step count as interrupted."""
        is_small = self.path.endswith(_SMALL_FILES) or "__pycache__" in self.path
        return self.verb in (OVERWRITE, EDIT, CREATE, FILL, UPLOAD) and not is_small


_SMALL_FILES = (".json", ".jsonl", ".txt", ".log", ".csv", ".yaml", ".pyc")
_Parser = Callable[..., FileOp | None]  # from the arguments of an audit event or a call


@dataclass
class _Writer:
    """Where a function takes its path. With `has_mode`, the next argument says whether it writes."""

    position: int
    keyword: str = ""
    has_mode: bool = False

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FileOp | None:
        path, mode = [*args[self.position : self.position + 2], None, None][:2]
        path, mode = kwargs.get(self.keyword, path), kwargs.get("mode", mode) if self.has_mode else "w"
        if not isinstance(path, str | os.PathLike) or not isinstance(mode, str) or mode in ("r", "rb"):
            return None  # a file object was already seen when it was opened
        name = os.fsdecode(path)
        return FileOp(UPLOAD if "://" in name else OVERWRITE if mode.startswith("w") else EDIT, name)


_S3_CHANGES = ("PutObject", "CopyObject", "CreateMultipartUpload", "DeleteObject", "DeleteObjects")


def _s3_call(args: Sequence[Any], _: Mapping[str, Any]) -> FileOp | None:
    if len(args) < 3 or args[1] not in _S3_CHANGES:
        return None
    return FileOp(UPLOAD, f"s3://{args[2].get('Bucket')}/{args[2].get('Key', '')}")


def _fsspec_open(args: Sequence[Any], kwargs: Mapping[str, Any]) -> FileOp | None:
    op = _Writer(2, "path", has_mode=True)(args, kwargs)
    return FileOp(UPLOAD, op.path) if op and op.verb == OVERWRITE else None


def _arrow_dataset(args: Sequence[Any], kwargs: Mapping[str, Any]) -> FileOp | None:
    op = _Writer(1, "base_dir")(args, kwargs)
    return op._replace(verb=FILL) if op and op.verb == OVERWRITE else op


def _shm_open(args: Sequence[Any], _: Mapping[str, Any]) -> FileOp | None:
    return FileOp(SHARE, f"/dev/shm/{args[0].lstrip('/')}") if args[1:] and args[1] & os.O_EXCL else None


# Functions that change files without an audit event.
_FUNCTIONS: dict[str, _Parser] = {
    "torch:_C.PyTorchFileWriter.__init__": _Writer(1),  # torch.save, torch.export.save and torch.package
    "torch:_C.ScriptModule.save": _Writer(1, "filename"),
    "torch:_C.ScriptModule._save_for_mobile": _Writer(1, "filename"),
    "torch:_C.ScriptFunction.save": _Writer(1, "filename"),
    "torch:_C._save_jit_module": _Writer(1),
    "torchvision.io.image:write_file": _Writer(0, "filename"),
    "torchaudio:save": _Writer(0, "uri"),
    "safetensors:serialize_file": _Writer(1, "filename"),
    "tokenizers:Tokenizer.save": _Writer(1, "path"),
    "h5py:File.__init__": _Writer(1, "name", has_mode=True),
    "tables.file:File.__init__": _Writer(1, "filename", has_mode=True),
    "soundfile:SoundFile.__init__": _Writer(1, "file", has_mode=True),
    "cv2:imwrite": _Writer(0, "filename"),
    "pyarrow.parquet:ParquetWriter.__init__": _Writer(1, "where"),
    "pyarrow.feather:write_feather": _Writer(1, "dest"),
    "pyarrow.csv:write_csv": _Writer(1, "output_file"),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": _Writer(1, "sink"),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": _Writer(1, "sink"),
    "pyarrow:output_stream": _Writer(0, "source"),
    "pyarrow.dataset:write_dataset": _arrow_dataset,
    "polars:DataFrame.write_csv": _Writer(1, "file"),
    "polars:DataFrame.write_parquet": _Writer(1, "file"),
    "faiss:write_index": _Writer(1),
    "xgboost:Booster.save_model": _Writer(1, "fname"),
    "lightgbm:Booster.save_model": _Writer(1, "filename"),
    "botocore.client:BaseClient._make_api_call": _s3_call,
    "aiobotocore.client:AioBaseClient._make_api_call": _s3_call,
    "fsspec.spec:AbstractBufferedFile.__init__": _fsspec_open,
    "_posixshmem:shm_open": _shm_open,
}
# Compiled classes, whose methods cannot be wrapped. Under `--steps` and `--try` a subclass takes their place.
_CLASSES = {"pyarrow:OSFile": _Writer(0, "path", has_mode=True), "cv2:VideoWriter": _Writer(0, "filename")}
# Programs that only report, and Python, which gets the recorder too.
_HARMLESS = re.compile(
    r"(\S*/)?(python[\d.]*|nvidia-smi|rocm-smi|hostname|uname|date|df|du|free|ls|nproc|ps|echo|squeue"
    r"|git (--version|rev-parse|describe|status|log|diff|show))( [^>;&`$]*)?"
)
_CHANGES_ROWS = re.compile(r"\s*(UPDATE|DELETE|REPLACE|DROP|ALTER|INSERT\s+OR\s+REPLACE|.*DO\s+UPDATE)\b", re.I | re.S)


def _open_event(path: Any, _mode: object, flags: int) -> FileOp | None:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) or isinstance(path, int):
        return None
    verb = CREATE if flags & os.O_EXCL else OVERWRITE if flags & os.O_TRUNC else APPEND if flags & os.O_APPEND else EDIT
    return FileOp(verb, _path(path))


def _program(words: Any) -> FileOp | None:
    """A program that the script starts, whose writes cannot be seen. Libraries' compilers and helpers are trusted."""
    words = [os.fsdecode(word) for word in ([words] if isinstance(words, str | bytes | os.PathLike) else words)]
    is_shell = words[1:2] == ["-c"] and words[0].endswith("sh")
    line = words[2] if is_shell else " ".join(words[:2] if words[0].endswith("git") else words[:1])
    if all(_HARMLESS.fullmatch(part.strip()) for part in line.split("|")) or inspection.is_called_by_library():
        return None
    return FileOp(RUN, os.path.basename(next((word for word in line.split() if "=" not in word), "sh")))


def _sql_statement(database: Any, statement: str) -> FileOp | None:
    """Inserts are allowed, like appends. So is libraries' SQL: MLflow and Optuna change only their own run's rows."""
    is_change = _CHANGES_ROWS.match(statement) and not inspection.is_called_by_library()
    return FileOp(EDIT, _path(database).removeprefix("file:").partition("?")[0]) if is_change else None


def _path(path: Any, dir_fd: int | None = None) -> str:
    if isinstance(path, int):
        return _path_of(path)
    name = os.fsdecode(path)
    return name if dir_fd is None or dir_fd < 0 else os.path.join(_path_of(dir_fd), name)


_EVENTS: dict[str, _Parser] = {
    "open": _open_event,
    "os.truncate": lambda path, _: FileOp(EDIT, _path(path)),
    "os.remove": lambda path, dir_fd: FileOp(DELETE, _path(path, dir_fd)),
    "shutil.rmtree": lambda path, dir_fd=None: FileOp(DELETE, _path(path, dir_fd)),
    "os.rename": lambda path, target, dir_fd, target_fd: FileOp(MOVE, _path(path, dir_fd), _path(target, target_fd)),
    "os.mkdir": lambda path, _, dir_fd: FileOp(CREATE, _path(path, dir_fd)),
    "os.symlink": lambda _, path, *dir_fds: FileOp(CREATE, _path(path, dir_fds[-1])),
    "subprocess.Popen": lambda _, words, *__: _program(words),
    "os.exec": lambda _, words, __: _program(words),
    "os.posix_spawn": lambda _, words, __: _program(words),
    "os.system": lambda line: _program(["sh", "-c", line]),
}


class FileHooks:
    """Announces each `FileOp` outside the scratch folder to `before`, which may raise or never return."""

    def __init__(self, control: Control, before: Callable[[FileOp], None]) -> None:
        self._folder, self._control, self._before = str(control.folder), control, before

    def install(self, patches: Patches, when_there: Callable[[str, Callable[[Any, str], None]], None]) -> None:
        """A job that is only watched gets the fewest hooks: enough to tell which of its steps also save."""
        _add_audit_hook()
        _installed.append(self)
        for target, parse in _FUNCTIONS.items():
            when_there(target, partial(patches.wrap, around=partial(self._write, parse)))
        for target, parse in _CLASSES.items() if self._control.options.steps else ():
            when_there(target, partial(patches.wrap_class, before=partial(self.announce, parse)))
        if self._control.options.race:
            when_there("builtins:open", partial(patches.wrap_builtin, around=self._open))
            for alias in ("io:open", "_io:open"):  # pickle looks `open` up under these names
                when_there(alias, lambda module, name: patches.set(module, name, open))
            when_there("_sqlite3:connect", partial(patches.wrap_builtin, around=self._connect))

    def remove(self) -> None:
        _installed.remove(self)

    def announce(self, parse: _Parser, *arguments: Any) -> None:
        try:
            op = parse(*arguments)
        except (OSError, TypeError, ValueError):  # not a path: the call itself gives the script the usual error
            return
        if op and not op.path.startswith(self._folder) and "\0" not in op.path + op.target:
            self._before(op)

    def _write(self, parse: _Parser, original: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        self.announce(parse, args, kwargs)
        return original(*args, **kwargs)

    def _open(self, original: AnyCallable, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Handles files that are opened for appending, which the guard lets through."""
        if not isinstance(mode, str) or "a" not in mode or str(file).startswith(self._folder):
            return original(file, mode, *args, **kwargs)
        is_discarded = self._control.is_set(Flag.RACING) and "+" not in mode  # so a dataset that logs can be raced
        opened = original(os.devnull if is_discarded else file, mode, *args, **kwargs)
        # A file object's own `truncate` raises no audit event, but `os.ftruncate` does.
        raw: Any = getattr(buffer := getattr(opened, "buffer", opened), "raw", buffer)
        raw.truncate = partial(_truncate, raw.fileno())
        return opened

    def _connect(self, original: AnyCallable, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        connection = original(database, *args, **kwargs)
        connection.set_trace_callback(partial(self.announce, _sql_statement, database))
        return connection


_installed: list[FileHooks] = []
on_open: list[Callable[[Any], None]] = []  # are given the path of each file that is opened, also for reading


def _truncate(descriptor: int, size: int | None = None) -> int:
    os.ftruncate(descriptor, size := os.lseek(descriptor, 0, os.SEEK_CUR) if size is None else size)
    return size


@cache
def _add_audit_hook() -> None:
    """Python cannot remove an audit hook, so a single one serves every `FileHooks` that is installed."""
    events, installed = _EVENTS, _installed

    def audit(event: str, arguments: Sequence[Any]) -> None:
        if event in events:
            for listener in on_open if event == "open" else ():
                listener(arguments[0])
            for hooks in installed:
                hooks.announce(events[event], *arguments)

    sys.addaudithook(audit)
