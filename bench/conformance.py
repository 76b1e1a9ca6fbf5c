"""The audit that every adapter must pass, ours or another package's, for all that it declares.

In a test: `assert conformance.check("NAME") == []`. By hand: `python -m loaderbench.conformance NAME`.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.datasets.extras import EXTRAS, require_extra
from loaderbench.datasets.modality import MODALITIES, Case, find_modality
from loaderbench.errors import Unavailable
from loaderbench.loaders.registry import find_adapter
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import RunOptions
from loaderbench.sweep.plan import RefusedPlan, Trial, in_rounds
from loaderbench.sweep.sweep import Sweep

__all__ = ["PARTS", "check"]

PARTS = ("basics", "corners", "ranks", "remote")

_COMMON = {"gpus": 0, "batch_size": 8, "loader.jit_cache": True, "protocol": "epochs"}
_COMMON |= {"loader.spawn_workers": False}  # each would import torch anew
_SMALL_SHARDS = {"loader.shard_size": 17}  # for a library that does not size its shards by itself
_RESTART_TASK = "loaderbench.api.restart_check:run"
_RESTART_BATCH_SIZE = 2  # so that the smallest case has room for two restarts


def check(
    loader: str, parts: Sequence[str] = PARTS, folder: Path | None = None, modalities: Sequence[str] = tuple(MODALITIES)
) -> list[str]:
    """Run `verify` over all that an adapter declares, and restart its `open_loader` in a few of those cases.

    Args:
        loader: The adapter's name, as in `loader=NAME`.
        parts: Which of `PARTS` to run.
        folder: Where to keep the data, results and logs. By default they are removed.
        modalities: Which to run, of those that the adapter declares.

    Returns:
        A line for each case that went wrong.

    Raises:
        Unavailable: If the library is missing, or MinIO for `remote`, or a modality's extra.
    """
    with tempfile.TemporaryDirectory(prefix="loaderbench-") as temporary:
        folder = (folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        carried = list(filter(find_adapter(loader).supports.carries, modalities))
        for extra in EXTRAS.keys() & carried:
            require_extra(extra)
        cases = [
            case
            for each in map(find_modality, carried)
            for part in parts
            for case in each.conformance_cases(part, folder)
        ]
        return list(_failures(loader, cases, folder))


def _failures(loader: str, cases: Sequence[Case], folder: Path) -> Iterator[str]:
    groups = Groups()
    knobs = {f"loader.{knob}" for knob in groups.knobs("loader", loader)}
    can = find_adapter(loader).supports
    common = _COMMON | {"loader": loader, "storage": "local" if can.local else "minio"}
    common |= {} if "loader.shard_mb" in knobs else _SMALL_SHARDS
    if not can.remote:  # a case that tries both ranks and MinIO still tries the ranks
        cases = [replace(one, keys={**one.keys, "storage": "local"}) if "ranks" in one.keys else one for one in cases]
    asked = [
        {
            key: value
            for key, value in (common | dict(case.keys)).items()
            if key in knobs or not key.startswith("loader.")
        }
        for case in cases
    ]
    results = ResultFolder(Path(tempfile.mkdtemp(prefix=f"{loader}-", dir=folder)))
    with Sweep(
        RunOptions(repeats=1, timeout_s=120, max_trials=len(cases), out=None, data_dir=folder / "data")
    ) as sweep:
        plans = sweep.plan([config_from_keys(keys, groups) for keys in asked])
        trials = [in_rounds(case.command, [plan], 1)[0] for case, plan in zip(cases, plans, strict=True)]
        rows = sweep.run(trials, results)
        passed = [(case, trial) for case, trial, row in zip(cases, trials, rows, strict=True) if row["status"] == "ok"]
        yield from _restart_failures(sweep, passed if can.subsets else [])
    for case, plan, row in zip(cases, plans, rows, strict=True):
        if row["status"] == "unavailable":
            raise Unavailable(row["message"])
        may_decline = case.may_decline or isinstance(plan, RefusedPlan)
        if row["status"] != "ok" and not (row["status"] == "unsupported" and may_decline):
            yield f"{case.command} {_typed(case)}: {row['status']}: {row['message']} (trial {row['trial_id']})"


def _restart_failures(sweep: Sweep, passed: Sequence[tuple[Case, Trial]]) -> Iterator[str]:
    """Restarts the first case, those with bucketing, and each modality's last, which has ranks and remote storage."""
    trains = [
        (case, trial) for case, trial in passed if trial.command == "verify" and trial.plan.config.phase == "train"
    ]
    last_by_unit = {trial.plan.unit: case for case, trial in trains}
    for number, (case, trial) in enumerate(trains):
        if number == 0 or trial.plan.config.bucketing or case is last_by_unit[trial.plan.unit]:
            plan = replace(trial.plan, config=replace(trial.plan.config, batch_size=_RESTART_BATCH_SIZE))
            outcome = sweep.runner.run(replace(trial, plan=plan, task=_RESTART_TASK, audits_resume=False))
            if outcome.status != "ok":
                yield f"open_loader {_typed(case)}: {outcome.status}: {outcome.message}"


def _typed(case: Case) -> str:
    return " ".join(f"{key}={value}" for key, value in case.keys.items())


def _main() -> int:
    parser = argparse.ArgumentParser("python -m loaderbench.conformance", description=__doc__)
    parser.add_argument("loader")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--modalities", nargs="+", choices=MODALITIES, default=tuple(MODALITIES))
    parser.add_argument("--folder", type=Path, help="keep data, results and logs here")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        failures = check(arguments.loader, arguments.parts, arguments.folder, arguments.modalities)
    except Unavailable as error:
        failures = [str(error)]
    print("\n".join(failures) or f"{arguments.loader} conforms.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(_main())
