"""`trials` and `command` run on `device` here. Only `make test-gpu` selects the real one."""

import os
from pathlib import Path

import pytest

import simulated_device
from loaderbench.loaders.setup import cuda
from loaderbench.results.folder import describe_machine
from loaderbench.settings import RunOptions
from loaderbench.sweep.sweep import Sweep


@pytest.fixture(scope="module", params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "real":
        if cuda.driver() is None:
            pytest.skip("There is no NVIDIA driver here, or it shows no GPU")
        if obstacle := cuda.torch_obstacle():
            pytest.fail(obstacle, pytrace=False)
    return request.param


@pytest.fixture(scope="module")
def sweep(device, data_dir, tmp_path_factory):
    options = RunOptions(repeats=1, timeout_s=120, max_trials=1000, out=None, data_dir=data_dir)
    with pytest.MonkeyPatch.context() as patch, Sweep(options) as running:
        if device == "simulated":
            folder = tmp_path_factory.mktemp("site")
            (folder / "sitecustomize.py").write_text("import simulated_device\nsimulated_device.install()\n")
            patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(simulated_device.__file__).parent}", os.pathsep)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(cuda, "driver", lambda: cuda.Driver((13, 0), ("Simulated GPU",)))
        describe_machine.cache_clear()
        yield running
    describe_machine.cache_clear()
