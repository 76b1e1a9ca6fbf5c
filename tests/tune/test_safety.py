import os
import runpy
import shlex
import subprocess
from dataclasses import replace

import pytest
import yaml

from commands import BROKEN
from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.trial.environment import can_retain
from loaderbench.tune.winner import write_program

BUYS_SPEED = (
    f"loader=custom loader.factory={BROKEN.with_name('resumed_loaders.py')}:quicker_in_blocks +loader.blocks=1,40"
)
KEYS = f"{BUYS_SPEED} allocator=default workers=0 protocol=epochs protocol.epochs=1 repeats=3 out=out"


@pytest.mark.parametrize(("asked", "blocks"), [("", 1), ("tune.shuffle_quality=0", 40)])
def test_tune_trades_the_shuffle_for_speed_only_if_asked(command, tmp_path, asked, blocks):
    done = command(f"tune {KEYS} {asked}")
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["loader.blocks"] == blocks
    assert ("Passed over for a shuffle quality below 0.75: 1 setting" in done.stdout) == (not asked)


@pytest.mark.skipif(not can_retain(), reason="allocator=retain needs glibc")
def test_the_program_that_tune_prints_runs_as_printed_with_the_winners_settings(command, tmp_path):
    keys = "workers=1 loader.prefetch=2 dataset.samples=33 dataset.image_size=16 batch_size=8 gpus=0 protocol=epochs"
    done = command(f"tune {keys} decoder=torchcodec normalize=device allocator=retain tune.trials=1 'out=my out'")
    out = tmp_path / "my out"
    code = (out / "best.py").read_text()
    assert code in done.stdout
    assert "loaderbench.open_loader(" in (out / "report.html").read_text()
    assert "plain_loader" not in code  # a DataLoader's arguments would not carry these settings
    best = yaml.safe_load((out / "best.yaml").read_text())
    assert (best["decoder"], best["normalize"]) == ("torchcodec", "device")

    # glibc takes a block this large from the heap, below the program break, only if it was told to retain memory.
    probe = "\nlibc = ctypes.CDLL(None)\nlibc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t\n"
    (out / "best.py").write_text(f"{code}{probe}assert libc.malloc(2**27) < libc.sbrk(0)")
    typed = code.splitlines()[0].removeprefix("# Run it with:")
    ran = subprocess.run(shlex.split(typed), cwd=os.sep, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.count("epoch")) == (0, 3), ran.stderr
    assert "set that first" not in ran.stderr


@pytest.mark.parametrize("name", ["pytorch", "torchdata"])
def test_a_winner_without_optimisations_is_also_given_without_loaderbench(name, tmp_path):
    config = config_from_keys({"loader": name, "workers": 1, "batch_size": 8, "gpus": 0}, Groups())
    write_program(config, tmp_path)
    batches = [batch.tolist() for batch in runpy.run_path(tmp_path / "best.py")["plain_loader"](range(20))]
    ids = [id for batch in batches for id in batch]
    assert (len(batches), sorted(ids)) == (3, list(range(20)))
    assert ids != sorted(ids)
    on_two_ranks = write_program(replace(config, ranks=2), tmp_path)
    assert "DistributedSampler(dataset, shuffle=True)" in on_two_ranks
    assert ("set_epoch" in on_two_ranks) == (name == "pytorch")  # torchdata calls it itself
