"""What the script is about to do to a file, from Python's audit events and the common writers that open files in C."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from loaderbench.profile.recorder import inspection
from loaderbench.profile.recorder.descriptors import path_of


class Act(NamedTuple):
    """`verb` completes "The script was about to …". `path` is as the script spelled it."""

    verb: str
    path: str
    target: str = ""  # of a move


OVERWRITE, EDIT, APPEND, CREATE = "overwrite", "write into", "append to", "create"
DELETE, MOVE, UPLOAD, RUN, SHARE = "delete", "move", "change", "run", "share"
FILL = "fill"  # a folder, with files of any name
_NOTES = (".json", ".jsonl", ".txt", ".log", ".csv", ".yaml", ".pyc")  # these take no time to write


def is_save(act: Act) -> bool:
    """Whether the time of the step that does this is partly a save's."""
    is_note = act.path.endswith(_NOTES) or "__pycache__" in act.path
    return act.verb in (OVERWRITE, EDIT, CREATE, FILL, UPLOAD) and not is_note


class Writer(NamedTuple):
    """Where a function takes its path. With `has_mode`, the next argument says whether it writes."""

    position: int
    keyword: str = ""
    has_mode: bool = False

    def act(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Act | None:
        path, mode = [*args[self.position : self.position + 2], None, None][:2]
        path, mode = kwargs.get(self.keyword, path), kwargs.get("mode", mode) if self.has_mode else "w"
        if not isinstance(path, str | os.PathLike) or not isinstance(mode, str) or mode in ("r", "rb"):
            return None  # a file object was seen as it was opened
        name = os.fsdecode(path)
        return Act(UPLOAD if "://" in name else OVERWRITE if mode.startswith("w") else EDIT, name)


WRITERS = {
    "torch:_C.PyTorchFileWriter.__init__": Writer(1),  # torch.save, torch.export.save and torch.package
    "torch:_C.ScriptModule.save": Writer(1, "filename"),
    "torch:_C.ScriptModule._save_for_mobile": Writer(1, "filename"),
    "torch:_C.ScriptFunction.save": Writer(1, "filename"),
    "torch:_C._save_jit_module": Writer(1),
    "torchvision.io.image:write_file": Writer(0, "filename"),
    "torchaudio:save": Writer(0, "uri"),
    "safetensors:serialize_file": Writer(1, "filename"),
    "tokenizers:Tokenizer.save": Writer(1, "path"),
    "h5py:File.__init__": Writer(1, "name", has_mode=True),
    "tables.file:File.__init__": Writer(1, "filename", has_mode=True),
    "soundfile:SoundFile.__init__": Writer(1, "file", has_mode=True),
    "cv2:imwrite": Writer(0, "filename"),
    "pyarrow.parquet:ParquetWriter.__init__": Writer(1, "where"),
    "pyarrow.feather:write_feather": Writer(1, "dest"),
    "pyarrow.csv:write_csv": Writer(1, "output_file"),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": Writer(1, "sink"),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": Writer(1, "sink"),
    "pyarrow:output_stream": Writer(0, "source"),
    "polars:DataFrame.write_csv": Writer(1, "file"),
    "polars:DataFrame.write_parquet": Writer(1, "file"),
    "faiss:write_index": Writer(1),
    "xgboost:Booster.save_model": Writer(1, "fname"),
    "lightgbm:Booster.save_model": Writer(1, "filename"),
}
# Compiled classes, which cannot be wrapped. Under `--steps` and `--try` a subclass takes their place.
CLASSES = {"pyarrow:OSFile": Writer(0, "path", has_mode=True), "cv2:VideoWriter": Writer(0, "filename")}
_S3_CHANGES = ("PutObject", "CopyObject", "CreateMultipartUpload", "DeleteObject", "DeleteObjects")
# They only report, or are a Python, which has the recorder too.
_HARMLESS = re.compile(
    r"(\S*/)?(python[\d.]*|nvidia-smi|rocm-smi|hostname|uname|date|df|du|free|ls|nproc|ps|echo|squeue"
    r"|git (--version|rev-parse|describe|status|log|diff|show))( [^>;&`$]*)?"
)
_CHANGES_ROWS = re.compile(r"\s*(UPDATE|DELETE|REPLACE|DROP|ALTER|INSERT\s+OR\s+REPLACE|.*DO\s+UPDATE)\b", re.I | re.S)


def _of_s3(args: Sequence[Any], _: Mapping[str, Any]) -> Act | None:
    if len(args) < 3 or args[1] not in _S3_CHANGES:
        return None
    return Act(UPLOAD, f"s3://{args[2].get('Bucket')}/{args[2].get('Key', '')}")


def _of_fsspec(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Act | None:
    act = Writer(2, "path", has_mode=True).act(args, kwargs)
    return Act(UPLOAD, act.path) if act and act.verb == OVERWRITE else None


def _of_dataset(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Act | None:
    act = Writer(1, "base_dir").act(args, kwargs)
    return act._replace(verb=FILL) if act and act.verb == OVERWRITE else act


def _of_segment(args: Sequence[Any], _: Mapping[str, Any]) -> Act | None:
    return Act(SHARE, f"/dev/shm/{args[0].lstrip('/')}") if args[1:] and args[1] & os.O_EXCL else None


# The functions to wrap, and the act that their arguments stand for.
CALLS: dict[str, Callable[[Sequence[Any], Mapping[str, Any]], Act | None]] = {
    **{target: writer.act for target, writer in WRITERS.items()},
    "botocore.client:BaseClient._make_api_call": _of_s3,
    "aiobotocore.client:AioBaseClient._make_api_call": _of_s3,
    "fsspec.spec:AbstractBufferedFile.__init__": _of_fsspec,
    "pyarrow.dataset:write_dataset": _of_dataset,
    "_posixshmem:shm_open": _of_segment,
}


def _of_open(path: Any, _mode: object, flags: int) -> Act | None:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) or isinstance(path, int):
        return None
    verb = CREATE if flags & os.O_EXCL else OVERWRITE if flags & os.O_TRUNC else APPEND if flags & os.O_APPEND else EDIT
    return Act(verb, _path(path))


def _of_program(words: Any) -> Act | None:
    """What another program does to files cannot be seen. Libraries start compilers and helpers, which are trusted."""
    words = [os.fsdecode(word) for word in ([words] if isinstance(words, str | bytes | os.PathLike) else words)]
    is_shell = words[1:2] == ["-c"] and words[0].endswith("sh")
    line = words[2] if is_shell else " ".join(words[:2] if words[0].endswith("git") else words[:1])
    if all(_HARMLESS.fullmatch(part.strip()) for part in line.split("|")) or inspection.is_called_by_library():
        return None
    return Act(RUN, os.path.basename(next((word for word in line.split() if "=" not in word), "sh")))  # noqa: PTH119


def of_statement(database: Any, statement: str) -> Act | None:
    """To insert a row is to append. Trackers such as MLflow and Optuna change the rows of their own run only."""
    is_change = _CHANGES_ROWS.match(statement) and not inspection.is_called_by_library()
    return Act(EDIT, _path(database).removeprefix("file:").partition("?")[0]) if is_change else None


def _path(path: Any, folder: int | None = None) -> str:
    if isinstance(path, int):
        return path_of(path)
    name = os.fsdecode(path)
    return name if folder is None or folder < 0 else os.path.join(path_of(folder), name)  # noqa: PTH118


def _of_link(_source: object, path: Any, *folders: int) -> Act:
    return Act(CREATE, _path(path, folders[-1]))


EVENTS: dict[str, Callable[..., Act | None]] = {
    "open": _of_open,
    "os.truncate": lambda path, _: Act(EDIT, _path(path)),
    "os.remove": lambda path, folder: Act(DELETE, _path(path, folder)),
    "shutil.rmtree": lambda path, folder=None: Act(DELETE, _path(path, folder)),
    "os.rename": lambda path, target, folder, there: Act(MOVE, _path(path, folder), _path(target, there)),
    "os.mkdir": lambda path, _, folder: Act(CREATE, _path(path, folder)),
    "os.symlink": _of_link,
    "subprocess.Popen": lambda _, words, *__: _of_program(words),
    "os.exec": lambda _, words, __: _of_program(words),
    "os.posix_spawn": lambda _, words, __: _of_program(words),
    "os.system": lambda line: _of_program(["sh", "-c", line]),
}
