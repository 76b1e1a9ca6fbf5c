"""What the simulated device cannot show: real models, copies, NCCL, and the libraries that work on the GPU."""

import subprocess
import sys

import pytest

import known_kernels
from commands import rows_of
from libraries import missing, require
from loaderbench.results.folder import gpu_names

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["real"], indirect=True)]


def all_ok(rows):
    assert [(row["status"], row.get("message")) for row in rows] == [("ok", None)] * len(rows)


def test_the_gpu_is_the_default(command, tmp_path):
    done = command("run dataset.samples=200 dataset.image_size=32 protocol=epochs repeats=1 out=out")
    assert done.returncode == 0, done.stderr
    assert [row["device"] for row in rows_of(tmp_path / "out")] == ["cuda"]


@pytest.mark.parametrize(
    "keys", ["model=resnet18 model.ema=true", "model=fasterrcnn dataset=random_boxes dataset.samples=40 batch_size=2"]
)
def test_models_train_and_validate_with_finite_losses(trials, keys):
    all_ok(trials(f"gpus=1 {keys} phase=train,eval"))


def test_two_gpus_train_together(trials):
    if len(gpu_names()) < 2:
        pytest.skip("There is one GPU here, and NCCL needs one for each rank")
    all_ok(trials("gpus=2 model=resnet18 phase=train,eval"))


@pytest.mark.parametrize("name", ["pytorch", "torchdata", "webdataset", "ffcv", "dali", "spdl"])
def test_a_library_delivers_the_right_data_to_the_gpu(trials, name):
    require(name)
    all_ok(trials(f"gpus=1 loader={name}", "verify") + trials(f"gpus=1 loader={name} model=resnet18"))


def test_the_optimisations_run_on_the_gpu(trials):
    optimisations = "normalize=device device_prefetch=true model.channels_last=true model.cudnn_benchmark=true"
    all_ok(trials(f"gpus=1 model=resnet18 {optimisations}") + trials("gpus=1 normalize=device", "verify"))


@pytest.mark.parametrize("name", ["ffcv", "spdl"])
def test_a_librarys_own_path_reaches_the_gpu(trials, name):
    require(name)
    # On tiny noise, FFmpeg's colours differ from Pillow's by more than `verify` allows, on a CPU too.
    rows = trials(f"gpus=1 loader={name} decoder=native dataset=random_photos dataset.samples=101", "verify")
    if rows[0]["status"] == "unavailable":
        missing(rows[0]["message"])
    all_ok(rows)


def test_gpus_0_sees_none(trials, results):
    (row,) = trials(f"loader=custom loader.factory={known_kernels.__file__}:tells_of_its_gpus")
    assert results.log_path(row["trial_id"]).read_text() == "0\n"


def test_measure_follows_a_step_that_starts_cuda(device):
    speed = subprocess.check_output([sys.executable, "-P", known_kernels.__file__], timeout=120)
    assert float(speed) == pytest.approx(known_kernels.BATCH / 0.02, rel=0.05)
