"""Unmodified training scripts, in processes of their own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from libraries import missing
from loaderbench.processes import free_port
from loaderbench.profile.session.race import RaceResult, SettingsRace, Winner, _checked
from loaderbench.results.statistics import Interval
from profiling import TORCH, Slow, codes, contents, profile_of, script

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def frameworks(monkeypatch):
    """A Python that has Lightning, Accelerate and Transformers, and no loaderbench."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    if not (python := Path(__file__).parents[2] / "build" / "frameworks" / "bin" / "python").exists():
        missing("Lightning and Transformers are not installed: run `make build/frameworks`")
    return python


@pytest.fixture
def short_race(monkeypatch):
    """The search is replaced by one run each for no workers and four. test_race.py has the real one."""

    def run(race):
        more = race._baseline.with_workers(4, False)
        before, after = _checked(race._run(race._baseline)), _checked(race._run(more))
        gain = Interval(before.batch_s / after.batch_s)
        return RaceResult(gain, [Winner(more.changes_from(race._baseline), gain)], step_s=race._step.model.seconds)

    monkeypatch.setattr("loaderbench.profile.session.shutdown._RUN_S", 0.1)
    monkeypatch.setattr(SettingsRace, "run", run)


def training_line(name):
    lines = (SCRIPTS / name).read_text().splitlines()
    return f"{SCRIPTS / name}:{next(n for n, line in enumerate(lines, start=1) if line.endswith('# training'))}"


@pytest.mark.slow
def test_a_seeded_script_has_the_same_losses_bit_for_bit_with_forked_spawned_and_no_workers(profiled):
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    command = [sys.executable, SCRIPTS / "plain.py", *map(json.dumps, [{}, {"num_workers": 2}, spawned])]
    alone, done = subprocess.run(command, capture_output=True, text=True, check=True), profiled("", *command)
    assert done.out == alone.stdout
    assert len(set(done.out.split())) == 3 * 26
    assert sorted(loader["settings"]["num_workers"] for loader in done.loaders) == [0, 1, 2]
    for loader in done.loaders:
        assert (loader["batches"], loader["samples"], "jitter" in loader["stages"]) == (26, 100, True)


@pytest.mark.slow
def test_torchrun_with_a_slow_rank(profiled, short_race, monkeypatch, every_step_counts):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    torchrun = Path(sys.executable).with_name("torchrun")
    done = profiled("--try --steps 40", torchrun, "--nproc-per-node", 2, *address, SCRIPTS / "ranks.py")
    assert (done.status, done.problems, done.slowest_rank) == (0, [], 1), done.err
    assert done.answer[0].startswith("Rank 1 holds up the others")
    for rank, loader in enumerate(done.loaders):
        assert (loader["rank"], loader["batches"]) == (rank, 40)
        least, most = json.loads(Path(f"{rank}.json").read_text())
        assert least - 0.02 < loader["wait_share"] < most + 0.02
    assert done.findings[0]["figure"] == "An epoch has 100 batches on rank 0 and 101 on rank 1."
    assert done.advice[0]["change"] == "num_workers=4"
    assert not Path("model.pt").exists()


@pytest.mark.slow
def test_ranks_without_a_launchers_variables_are_counted_and_race_though_one_is_blocked(
    profiled, short_race, monkeypatch
):
    """As under Slurm or MPI. Rank 1 is left waiting for rank 0's gradients, with its log unflushed."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("model.pt").write_text("trained for a week")
    text = """
import torch.distributed as dist
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
dist.get_world_size = lambda: 16
log = open(f"{sys.argv[1]}.log", "w")
for number, _ in enumerate(DataLoader(range(999), None, collate_fn=lambda index: time.sleep(0.02) or index)):
    step()
    dist.all_reduce(weight.grad)
    print(number, file=log)
    if number == 11:
        os.makedirs("sharded", exist_ok=True), torch.save(weight, f"sharded/{sys.argv[1]}"), dist.barrier()
        if sys.argv[1] == "0":
            torch.save(weight, "model.pt")
"""
    python = " ".join(script(text, start=TORCH))
    for options in ("--try", "--steps 10"):
        store = Path(options).resolve().with_suffix(".store").as_posix().replace(" ", "")
        done = profiled(options, "sh", "-c", f"{python} 0 {store} & {python} 1 {store}; wait")
        assert (done.status, done.problems, bool(done.advice)) == (0, [], options == "--try"), done.err
        assert {len(Path(f"{rank}.log").read_text().split()) for rank in "01"} == {12 if done.advice else 10}
    assert (Path("model.pt").read_text(), Path("sharded").exists()) == ("trained for a week", False)


def test_a_script_that_spawned_workers_would_run_again_is_not_raced(profiled):
    text = "torch.multiprocessing.set_start_method('spawn')\nfor _ in DataLoader(range(999)):\n    step()"
    assert 'put it under `if __name__ == "__main__":`' in profiled("--try", *script(text, start=TORCH)).answer[3]


@pytest.mark.slow
def test_a_dataset_that_caches_what_it_reads_through_one_handle(profiled):
    text = """
np.repeat(np.arange(999, dtype="int32"), 4096).tofile("records")
records = open("records", "rb")
def load(index):
    records.seek(index * 16384)
    time.sleep(0.01)
    np.save(f"{index}.npy", np.frombuffer(records.read(4), "int32"))
    return index
for _ in DataLoader(range(999), None, shuffle=True, collate_fn=load):
    step()
"""
    done = profiled("--try", *script(text, start=TORCH))
    assert [int(np.load(path)[0]) == int(path.stem) for path in Path().glob("*.npy")] == [True] * 30
    assert (done.advice, [finding["code"] for finding in done.findings][:1]) == ([], ["shared_file"])
    assert re.match(r"Nothing was raced: the dataset writes \d+.npy", done.answer[3])
    assert "num_workers" not in done.err


@pytest.mark.slow
def test_a_file_that_is_opened_on_first_use_is_raced_as_each_worker_would_open_it(profiled, short_race):
    text = """
import functools
np.repeat(np.arange(999, dtype="int32"), 4096).tofile("records")
records = functools.cache(lambda: open("records", "rb"))
def load(index):
    records().seek(index * 16384)
    time.sleep(0.01)
    return torch.tensor(list(records().read(4)))
for _ in DataLoader(range(999), None, shuffle=True, collate_fn=load):
    step()
"""
    done = profiled("--try", *script(text, start=TORCH))
    assert (done.problems, done.advice[0]["change"]) == ([], "num_workers=4"), done.err


@pytest.mark.slow
def test_a_compiled_step_with_its_backward_pass_is_as_it_was(profiled):
    text = """
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
@torch.compile(backend="aot_eager")
def train(batch):
    (loss := model(batch).square().mean()).backward()
    return loss
print([train(batch).item() for batch in DataLoader(torch.rand(40, 4), 4)])
print(dict(torch._dynamo.utils.counters["frames"]), torch._dynamo.utils.counters["graph_break"].total())
"""
    alone = subprocess.run(script(text, start=TORCH), capture_output=True, text=True, check=True)
    done = profiled("", *script(text, start=TORCH))
    assert (done.out, done.problems) == (alone.stdout, [])
    assert done.err.startswith(f"{alone.stderr}\n{done.answer[0]}")


def test_try_comes_before_the_first_checkpoint_and_names_the_line(profiled, short_race):
    Path("model").write_text("trained for a week")
    done = profiled("--try", sys.executable, SCRIPTS / "slow_storage.py")
    assert (done.status, done.bottleneck, done.loaders[0]["batches"]) == (0, "loader", 20)
    assert done.race["step_ms"] >= 7  # it sleeps for 10, and time without a core is taken off
    assert f"At {SCRIPTS}/slow_storage.py:13, set num_workers=4: training runs " in "\n".join(done.answer)
    assert Path("model").read_text() == "trained for a week"


def test_lightning(profiled, frameworks):
    done = profiled("", frameworks, SCRIPTS / "with_lightning.py")
    assert (done.status, done.problems) == (0, []), done.err
    training, validation = done.loaders
    assert training["created_at"] == training_line("with_lightning.py")
    assert (training["epochs"], training["batches"], training["samples"]) == (2, 20, 160)
    assert validation["batches"] == 2 + 2 * 3  # with the check before training
    assert "collate" in training["stages"]


def test_transformers_trainer(profiled, frameworks, short_race):
    Path("checkpoints/checkpoint-8").mkdir(parents=True)
    Path("checkpoints/checkpoint-8/model.safetensors").write_text("trained for a week")
    before = contents("checkpoints")
    done = profiled("--try", frameworks, SCRIPTS / "with_trainer.py")
    assert (done.status, done.problems) == (0, []), done.err
    (loader,) = done.loaders
    assert (loader["created_at"], loader["batches"], loader["samples"]) == (training_line("with_trainer.py"), 16, 32)
    assert loader["load_ms"] >= 40
    assert "\nIn TrainingArguments, set dataloader_num_workers=4: " in "\n".join(done.answer)
    assert contents("checkpoints") == before


def test_a_buffer_of_recent_samples_is_not_taken_for_a_cache(clock):
    """Ultralytics keeps one for its mosaics."""

    class Buffered(Slow):
        def __getitem__(self, index):
            self.recent[index] = super().__getitem__(index)
            if len(self.recent) > 16:
                self.recent.pop(next(iter(self.recent)))
            return self.recent[index]

    dataset = Buffered(40, 0.02)
    dataset.recent = {}
    assert codes(profile_of(DataLoader(dataset), 0.01)) == ["too_few_workers"]


def test_trainers_setting_is_named_as_the_option_of_its_parser(profiled, frameworks):
    text = (SCRIPTS / "with_trainer.py").read_text().replace("Trainer, T", "HfArgumentParser, Trainer, T")
    parsed = "(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
    Path("train.py").write_text(re.sub(r"arguments = .*", parsed, text))
    options = "--output_dir", "checkpoints", "--use_cpu", "--report_to", "none", "--per_device_train_batch_size", 2
    done = profiled("--steps 10", frameworks, "train.py", *options)
    assert re.search(r"Try --dataloader_num_workers \d", json.dumps(done.findings)), done.err
