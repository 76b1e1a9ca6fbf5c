"""Real file systems that are too small, mounted in a namespace of the test's own."""

import shutil
import subprocess

import pytest

from commands import BIN, own, rows_of

IN_NAMESPACE = ["unshare", "--map-root-user", "--mount", "sh", "-c"]


def with_small(place, size, script, folder):
    """Runs a script in which `$0` is loaderbench."""
    mount = f"mkdir -p {place} && mount -t tmpfs -o size={size} none {place}"
    if (
        not shutil.which("unshare")
        or subprocess.run([*IN_NAMESPACE, mount], cwd=folder, capture_output=True).returncode
    ):
        pytest.skip("This machine allows no mount namespace")
    command = [*IN_NAMESPACE, f"{mount} && {script}", BIN / "loaderbench"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_a_small_dev_shm_is_named_with_its_remedy(tmp_path):
    keys = "gpus=0 dataset.samples=20 batch_size=10 protocol=epochs repeats=1 data_dir=data out=out"
    with_small("/dev/shm", "1m", f'"$0" run {keys}', tmp_path)
    (row,) = rows_of(tmp_path / "out")
    assert row["status"] == "failed"
    assert "enlarge /dev/shm" in row["message"]


def test_a_disk_that_fills_while_preparing_keeps_nothing_half_written(tmp_path):
    # The images' bytes would fit, but each takes a whole block.
    prepare = '"$0" prepare dataset.samples=500 dataset.image_size=16 data_dir=data'
    done = with_small("data", "1m", f"{prepare}; echo $?; find data -name '*.jpg'", tmp_path)
    assert done.stdout == "2\n"
    assert "is full: free space or set data_dir" in done.stderr


@pytest.mark.slow
def test_a_disk_that_fills_under_the_results_keeps_the_finished_trials(tmp_path):
    run = f'"$0" run {own("healthy")} gpus=0 protocol=epochs repeats=8 out=disk/out'
    done = with_small(
        "disk", "64k", f"{run}; echo $?; mount -o remount,size=9m disk && {run} && cp -r disk/out .", tmp_path
    )
    assert done.stdout.startswith("1\n")
    assert "No space left on device" in done.stderr
    assert "of 8 trials are done already" in done.stderr
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok"] * 8
