"""The winner as it is handed to the real job: best.yaml, and a program that opens it."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

import yaml

from loaderbench.datasets import catalog
from loaderbench.datasets.schema import Schema
from loaderbench.formatting import as_typed, printable
from loaderbench.loaders.adapter import PLAIN_FILES, Spec
from loaderbench.results.folder import replacing
from loaderbench.results.grouping import OPTIMISATIONS, without
from loaderbench.settings import Config
from loaderbench.sweep.support import adapter_of, installation, reads_dataset
from loaderbench.trial import environment

BEST, PROGRAM = "best.yaml", "best.py"
_BENCHMARK_ONLY = ("model", "protocol", "network", "barrier", "cache", "storage.count")
_AUGMENTATIONS = {
    "paper": "a random horizontal flip and a random 8×8 cutout, after a centre crop",
    "imagenet": "a random resized crop and a random horizontal flip",
}
_TRAINING_LOOP = """\
if __name__ == "__main__":  # a spawned worker imports this file again
    with loaderbench.open_loader({best!a}) as loader:
        for epoch in range(3):
            began = time.monotonic()
            for batch in loader:
                pass  # your training step
            print(f"epoch {{epoch}}: {{time.monotonic() - began:.2f}} s")"""


def write_best(config: Config, schema: Schema | None, data_dir: Path, folder: Path) -> None:
    """`schema` is the data's, or None for a user's own loader."""
    notes = ["For loaderbench.open_loader.", *describe_best(config, schema)]
    comments = "".join(f"# {printable(' '.join(note.split()))}\n" for note in notes)
    keys = for_training(config) | {"data_dir": str(data_dir.resolve())}
    with replacing(folder / BEST) as temporary:
        temporary.write_text(comments + yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")


def for_training(config: Config) -> dict[str, Any]:
    """The configuration's keys, without those that only stood in for the real job or shortened the benchmark."""
    shortcuts = list(_BENCHMARK_ONLY)
    if not catalog.is_generated(config.dataset.name):  # generated data has no other size than this
        shortcuts.append("dataset.samples")
    is_our_minio = config.storage.name == "minio" and not config.storage.knobs.get("endpoint")
    if is_our_minio and adapter_of(config).supports.local:
        shortcuts.append("storage")
    return {key: value for key, value in without(config.keys(), shortcuts).items() if value is not None}


def describe_best(config: Config, schema: Schema | None) -> list[str]:
    """The augmentation that best.yaml applies, and the notable keys that it leaves out."""
    keys, kept = config.keys(), for_training(config)
    usual = {"dataset.samples": None, "model": "none", "storage": "local", "network": "direct", "cache": "warm"}
    changed = (key for key, value in usual.items() if key not in kept and keys.get(key) != value)
    left_out = " ".join(f"{key}={as_typed(keys[key])}" for key in changed)
    sentences = [f"Augmentation: {_augmentation(config, schema)}."]
    return sentences + [f"{BEST} leaves out what only served the benchmark: {left_out}."] * bool(left_out)


def _augmentation(config: Config, schema: Schema | None) -> str:
    transform = config.transform.name
    if schema is None:
        return "only what your own loader does"
    if transform == "custom":
        return f"only what {config.transform.knobs['factory']} does"
    if config.phase == "eval":
        return "none, as phase=eval"
    if schema.modality == "video":
        return "each clip starts at a random frame"
    if transform not in _AUGMENTATIONS:
        return f"none (transform={transform})"
    if schema.task == "detection":
        return f"a random crop that keeps the boxes, and a random horizontal flip (transform={transform})"
    return f"{_AUGMENTATIONS[transform]} (transform={transform})"


def write_program(config: Config, folder: Path) -> str:
    """Writes best.py, and returns its text: a training loop on the winner, in a process that is set up as a trial's."""
    variables = dict(adapter_of(config).package.environment) if reads_dataset(config) else {}
    imports, set_up = ["time"], []
    if config.allocator:
        variables |= environment.ENVIRONMENT
        imports.append("ctypes")
        set_up.append(
            "# allocator=retain. glibc reads its variables only at start-up, so they reach only spawned workers."
        )
        set_up += [f"ctypes.CDLL(None).mallopt({name}, {value})" for _, name, value in environment.MALLOC_SETTINGS]
    if variables:
        imports.append("os")
        set_up = [*(f"os.environ[{name!a}] = {value!a}" for name, value in variables.items()), *set_up]
    blocks = [
        "\n".join([f"# Run it with: {_command(config, folder)}", *(f"import {module}" for module in sorted(imports))]),
        "import loaderbench",
        "\n".join(set_up),
        _plain_function(config),
        _TRAINING_LOOP.format(best=str((folder / BEST).resolve())),
    ]
    code = "\n\n".join(filter(None, blocks))
    with replacing(folder / PROGRAM) as temporary:
        temporary.write_text(f"{code}\n", encoding="utf-8")
    return code


def _command(config: Config, folder: Path) -> str:
    """On one line, so that no path can end the comment. A library may have an interpreter of its own."""
    found = installation(config)
    variables = [f"{name}={shlex.quote(value)}" for name, value in found.environment.items()]
    words = shlex.join([found.python, str((folder / PROGRAM).resolve())])
    return printable(" ".join([*variables, words])).replace("\n", "?")


def _plain_function(config: Config) -> str:
    """The winner without loaderbench, but only if the loader's own arguments are all that there is to it."""
    if not reads_dataset(config) or adapter_of(config).format != PLAIN_FILES:
        return ""
    modality, keys = catalog.modality_of(config.dataset.name), config.keys()
    if not modality or config.decoder != modality.decoders[0] or any(map(keys.get, (*OPTIMISATIONS, "bucketing"))):
        return ""
    spec = Spec(
        batch_size=config.batch_size,
        workers=config.workers,
        world_size=config.ranks,
        seed=config.seed,
        shuffle=config.shuffle,
        device="cuda" if config.gpus else "cpu",
        knobs=config.loader.knobs,
    )
    if not (code := adapter_of(config).snippet(spec)):
        return ""
    lines = ['"""The same settings without loaderbench, on a map-style dataset of your own."""', code, "return loader"]
    return "def plain_loader(dataset):\n" + textwrap.indent("\n".join(lines), "    ")
