import os
import shlex
import subprocess

import pytest

from commands import BIN, OWN_CODE, loaderbench, rows_of
from libraries import require
from loaderbench.processes import free_port

SMALL = "gpus=0 dataset.samples=50 dataset.image_size=16 batch_size=8 workers=0 protocol=epochs repeats=1"


@pytest.mark.slow
def test_two_torchrun_nodes_run_one_sweep_and_outlive_a_killed_rank(tmp_path):
    port = free_port()
    keys = f"{SMALL} loader=pytorch,webdataset,custom loader.factory={OWN_CODE}:second_rank_is_killed"
    keys += " data_dir=data out=out"
    nodes = []
    for node in (0, 1):
        (tmp_path / f"{node}").mkdir()  # the hosts share no disk
        launch = f"--nnodes=2 --node-rank={node} --master-addr=127.0.0.1 --master-port={port}"
        launch += " --local-addr=127.0.0.1 --no-python"
        command = [BIN / "torchrun", *launch.split(), BIN / "loaderbench", "run", "-m", *shlex.split(keys)]
        nodes.append(subprocess.Popen(command, cwd=tmp_path / f"{node}", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}))
    try:
        assert nodes[0].wait(600) == 1
        nodes[1].wait(600)
    finally:
        for process in nodes:
            process.terminate()
    rows = {row["loader"]: row for row in rows_of(tmp_path / "0" / "out")}
    assert {name: row["status"] for name, row in rows.items()} == {
        "pytorch": "ok",
        "webdataset": "ok",
        "custom": "failed",
    }
    assert [rows["pytorch"][name] for name in ("ranks", "samples", "missing", "processes")] == ["2", "100", "0", "2"]
    assert "Rank 1 was ended by SIGKILL" in rows["custom"]["message"]
    assert not (tmp_path / "1" / "out").exists()


def test_the_ranks_of_a_torchrun_node_share_mosaic_s_folder(tmp_path):
    require("mosaic")
    launch = (
        f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()} --local-addr=127.0.0.1 --no-python"
    )
    keys = f"{SMALL} loader=mosaic workers=1 data_dir=data out=out".replace("workers=0 ", "")
    command = [BIN / "torchrun", *launch.split(), BIN / "loaderbench", "run", *keys.split()]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=600)
    (row,) = rows_of(tmp_path / "out")
    assert [row[name] for name in ("status", "ranks", "samples", "missing")] == ["ok", "2", "100", "0"], row["message"]


@pytest.mark.slow
def test_submitit_s_jobs_merge_into_one_folder(tmp_path):
    launcher = "hydra/launcher=submitit_local hydra.launcher.timeout_min=10"
    done = loaderbench(f"run -m {SMALL} loader=pytorch,webdataset {launcher} out=out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted((row["loader"], row["samples"]) for row in rows_of(tmp_path / "out")) == [
        ("pytorch", "100"),
        ("webdataset", "100"),
    ]
    assert len(list((tmp_path / "out" / "hydra").glob(".submitit/*/*_log.out"))) == 2
    assert not (tmp_path / "multirun").exists()
