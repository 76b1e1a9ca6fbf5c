"""Where a sweep's results go, the record that each trial leaves there, and which records a resumed sweep keeps."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.folders import new_dated_folder
from loaderbench.results.columns import COLUMNS, SCHEMA_VERSION, WARNING_SEPARATOR, Metrics, TrialRow
from loaderbench.results.folder import ResultFolder, describe_machine, replacing, write_json
from loaderbench.results.load import folder_of_long_runs
from loaderbench.settings import Demand
from loaderbench.storage.secrets import scrub
from loaderbench.sweep.plan import RunnablePlan, Trial
from loaderbench.trial.job import Outcome
from loaderbench.user_code import file_hash

log = logging.getLogger(__name__)

RESULTS = Path("results")
SUPERSEDED = "superseded"


def check_destination(out: Path | None) -> None:
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"out={out} is a file: name a folder.")
    if out and (out / "trials.csv").exists() and not (out / "trials").is_dir():
        raise UsageError(
            f"{out} has a trials.csv without the records behind it, which would be lost: choose another `out`."
        )


def open_destination(out: Path | None, command: str) -> ResultFolder:
    if not out and RESULTS.exists() and not RESULTS.is_dir():
        raise UsageError(f"{RESULTS} is not a folder: set `out`.")
    try:
        folder = ResultFolder(out or new_dated_folder(RESULTS.resolve()))
        (folder.path / "trials").mkdir(parents=True, exist_ok=True)
        folder.begin(command, describe_machine())
    except OSError as error:
        raise UsageError(f"Cannot write to {out or RESULTS} ({error.strerror}): set `out` to another folder.") from None
    if folder.path.parent == RESULTS.resolve() and folder.path.name != "latest":
        with suppress(OSError), replacing(RESULTS / "latest") as link:
            link.symlink_to(folder.path.name)
    return folder


def save(folder: ResultFolder, trial: Trial, outcome: Outcome, started: datetime) -> TrialRow:
    plan, config, machine = trial.plan, trial.plan.config, describe_machine()
    keys = config.keys()
    planned = Metrics(
        loader_version=plan.installation.version if isinstance(plan, RunnablePlan) else None,
        dataset_fingerprint=plan.samples.fingerprint if plan.samples else None,
        link=None if config.storage.name == "local" else "real" if config.network.name == "direct" else "simulated",
        unit=plan.unit,
        epoch_samples=plan.samples.per_epoch if plan.samples else None,
    )
    row: TrialRow = {
        "schema_version": SCHEMA_VERSION,
        "trial_id": trial.id,
        "config_id": config.id,
        "repeat": trial.repeat,
        "command": trial.command,
        "started_at": started.astimezone(UTC).isoformat(timespec="milliseconds"),
        "machine_id": machine["machine_id"],
        "status": outcome.status,
        "message": scrub(outcome.message),
        "cause_code": outcome.cause,
        "warnings": scrub(WARNING_SEPARATOR.join(warning.text for warning in outcome.warnings)),
        "warning_codes": WARNING_SEPARATOR.join(warning.code for warning in outcome.warnings),
        **keys,
        "filter": config.filter if isinstance(config.filter, str) else json.dumps(config.filter, ensure_ascii=False),
        "device": "cuda" if config.gpus else "cpu",
        **planned | outcome.metrics,
    }
    row = {name: row[name] for name in [*COLUMNS, *keys] if row.get(name) not in (None, "")}
    folder.log_path(trial.id).unlink(missing_ok=True)
    if outcome.log:
        with replacing(folder.log_path(trial.id)) as temporary:
            temporary.write_text(scrub(outcome.log), encoding="utf-8")
    record = {"row": row, "config": keys, "machine": machine, "breakdown": outcome.breakdown, "code": outcome.code}
    folder.save(record, outcome.trace, outcome.predictions)
    return row


class ResumeState:
    """What a result folder held when a sweep began."""

    def __init__(self, folder: ResultFolder) -> None:
        self.folder = folder
        self.finished: dict[str, TrialRow] = {}
        self._attempts: dict[tuple[str, str, int], list[str]] = defaultdict(list)
        for row in (record["row"] for record in folder.records()):
            if row["status"] == "ok":
                self.finished[row["trial_id"]] = row
            else:
                self._attempts[row["command"], row["config_id"], row["repeat"]].append(row["trial_id"])

    def forget_attempts(self, trial: Trial) -> None:
        """Mending a library or the data changes a trial's id, and its failed row is replaced all the same."""
        for trial_id in self._attempts.pop((trial.command, trial.plan.config.id, trial.repeat), []):
            if trial_id != trial.id:
                self.folder.remove(trial_id)


def restate_demand(folder: ResultFolder, trials: Sequence[Trial], key: float | str | None) -> None:
    """Give a newly typed demand to these configurations' stored trials, which are resumed and not run again."""
    if not key:
        return
    demand, configs = Demand.of(key), {trial.plan.config.id for trial in trials}
    cells = {"demand": demand.samples_per_s, "demand_from": demand.source}
    for record in folder.records():
        row = record["row"]
        if row["config_id"] in configs and row | cells != row:
            write_json(folder.path / "trials" / f"{row['trial_id']}.json", record | {"row": row | cells})


def set_aside_superseded(folder: ResultFolder, trials: Sequence[Trial]) -> None:
    """Move trials whose user's code has been edited since to a folder within, so that none is resumed or pooled."""
    own = [trial for trial in trials if _runs_own_code(trial)]
    if not own:
        return
    configs = {trial.plan.config.id for trial in own}
    ids = {(trial.command, trial.plan.config.id, trial.repeat): trial.id for trial in own}
    hash_now = cache(file_hash)

    def is_superseded(row: Mapping[str, Any], code: Mapping[str, str] | None) -> bool:
        if code is None:  # a stored record may list no files; its id covers the code too
            return bool(ids.get((row["command"], row["config_id"], row["repeat"]), row["trial_id"]) != row["trial_id"])
        # A file that has gone was a temporary one, or else the file that imported it has changed too.
        return any(Path(file).is_file() and hash_now(Path(file)) != then for file, then in code.items())

    edits = folder.path / SUPERSEDED
    place = edits / str(max((int(old.name) for old in edits.glob("*") if old.name.isdecimal()), default=0) + 1)
    moved = 0
    for source in (folder, folder_of_long_runs(folder)):  # a stale long run would overrule the new trials
        records = (record for record in source.records() if record["row"]["config_id"] in configs)
        stale = [record["row"] for record in records if is_superseded(record["row"], record.get("code"))]
        for row in (row for row in stale if row["status"] == "ok"):  # the others are replaced anyway
            moved += 1
            for file in list(source.path.glob(f"*/{row['trial_id']}.*")):
                target = place / file.relative_to(folder.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
    if moved:
        log.info("Your code has changed since %d of the trials ran: they are now in %s", moved, place)


def _runs_own_code(trial: Trial) -> bool:
    keys = trial.plan.config.keys()
    return any(value and key.endswith((".factory", ".adapter")) for key, value in keys.items())
