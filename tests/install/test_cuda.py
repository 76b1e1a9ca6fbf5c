"""Builds of torch and DALI, against stand-ins for NVIDIA's driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import known_kernels
import stand_in_driver
from hosting import files_of, plain_venv, wheel
from loaderbench.config import rules
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.errors import Unavailable
from loaderbench.loaders import dali
from loaderbench.loaders.setup import cuda
from loaderbench.loaders.setup import environments as pins
from loaderbench.loaders.setup.environments import locate
from loaderbench.settings import RunOptions
from loaderbench.sweep.sweep import Sweep

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="compiles a Linux driver")


@pytest.fixture
def use_driver(tmp_path, monkeypatch):
    """In this process."""

    def use(*version):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        folder = stand_in_driver.build(tmp_path / "driver", *version) if version else tmp_path
        monkeypatch.setattr(cuda, "LIBRARY", str(folder / "libcuda.so.1"))

    caches = cuda.driver, rules._can_use_gpus
    for function in caches:
        function.cache_clear()
    yield use
    for function in caches:
        function.cache_clear()


@pytest.fixture
def sweep(tmp_path, data_dir, monkeypatch, use_driver):
    """Whose trials find a driver for CUDA 11, which is too old for any torch that loaderbench takes."""
    use_driver(11080)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "driver"), os.pathsep)
    monkeypatch.setattr("loaderbench.sweep.records.describe_machine", lambda: {"machine_id": "stand-in"})
    with Sweep(RunOptions(repeats=1, timeout_s=120, max_trials=1000, out=None, data_dir=data_dir)) as running:
        yield running


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "gpus", "said"),
    [
        ((), "13.0", 0, None),
        ((13000,), "13.0", 1, None),
        ((13000,), "12.6", 1, None),
        ((12020,), "12.6", 1, None),
        ((12080,), "13.0", 0, "driver is for CUDA 12.8: install torch==2.50.0+cu126 and torchvision==0.65.0+cu126"),
        ((13000,), None, 0, "without CUDA: install torch==2.50.0+cu130"),
        ((13000, 70), "13.0", 0, "no kernels for the Stand-in 0: install torch==2.50.0+cu126"),
        ((12080, 100), "12.8", 1, None),
        ((12080, 100), "13.0", 0, "update the driver"),
        ((11080,), "12.6", 0, "update the driver"),
    ],
)
def test_the_default_is_a_gpu_only_where_torch_can_use_it(
    use_driver, tmp_path, monkeypatch, caplog, driver, torch_cuda, gpus, said
):
    files = files_of("torch", "2.50.0+local") | files_of("torchvision", "0.65.0")
    files |= {"torch/__init__.py": "raise SystemExit", "torch/version.py": f"cuda = {torch_cuda!r}"}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    use_driver(*driver)
    assert [config.gpus for config in expand(["workers=0,1"], True, Groups())[0]] == [gpus, gpus]
    assert [said in message for message in caplog.messages] == ([True] if said else [])


def test_under_an_old_driver_a_gpu_is_unavailable_and_cpus_work(trials, results):
    (asked,) = trials("gpus=1")
    assert asked["status"] == "unavailable"
    assert "update the driver" in asked["message"]
    (model,) = trials("model=resnet18 dataset.samples=8 workers=0 protocol=epochs protocol.epochs=1")
    assert model["status"] == "ok", model["message"]
    (row,) = trials(f"loader=custom loader.factory={known_kernels.__file__}:tells_of_its_gpus")
    assert results.log_path(row["trial_id"]).read_text() == "0\n"


def make(folder, driver, *arguments, **variables):
    for path in ("Makefile", "pins.txt", "pyproject.toml", "loaders/setup/cuda.py"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path)
    # An empty CUDA_VISIBLE_DEVICES hides this machine's own GPUs.
    variables |= {"LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "0" if driver else ""}
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "MAKE", "TORCH_"))}
    command = ["make", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, cwd=folder, env=ours | variables, capture_output=True, text=True, check=True)


def test_make_setup_leaves_torch_to_pip_unless_the_driver_needs_another_build(tmp_path):
    plain = make(tmp_path, None, "--dry-run", "setup").stdout
    assert "torch" not in plain.replace(sys.executable, "")
    assert make(tmp_path, stand_in_driver.build(tmp_path / "new", 13000), "--dry-run", "setup").stdout == plain
    older = make(tmp_path, stand_in_driver.build(tmp_path / "old", 12080), "--dry-run", "setup").stdout
    assert older.index("+cu126") < older.index("--editable")


def test_make_bench_installs_no_developers_tools(tmp_path):
    assert "[dev]" not in make(tmp_path, None, "--dry-run", "bench").stdout
    assert "[dev]" in make(tmp_path, None, "--dry-run", "test").stdout


def test_make_setup_names_the_build_and_takes_it_from_the_users_index(tmp_path):
    driver, index = stand_in_driver.build(tmp_path / "driver", 12080), tmp_path / "whl" / "cu126"
    versions = dict(line.split("==") for line in (ROOT / "pins.txt").read_text().split())
    pip = plain_venv(tmp_path / ".venv") / "bin" / "pip"  # ours is lent, since installing one takes seconds
    pip.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m pip --python .venv "$@"\n')
    pip.chmod(0o755)
    (tmp_path / "empty").mkdir()
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": (tmp_path / "empty").as_uri()}
    assert f"need torch=={versions['torch']}+cu126" in make(tmp_path, driver, ".venv/torch-cu126", **offline).stderr
    index.mkdir(parents=True)
    for name in (names := ("torch", "torchvision", "torchcodec")):
        wheel(index / name, name, f"{versions[name]}+cu126")
        (file,) = (index / name).iterdir()
        (index / name / "index.html").write_text(f'<!DOCTYPE html><a href="{file.name}">{file.name}</a>')
    make(tmp_path, driver, ".venv/torch-cu126", TORCH_INDEX=index.parent.as_uri(), **offline)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    assert [pins.version_of(name, packages) for name in names] == [f"{versions[name]}+cu126" for name in names]


@pytest.mark.parametrize(
    ("driver", "installed", "chosen"),
    [((), None, 130), ((13000,), None, 130), ((12080,), None, 120), ((13000, 70), None, 120), ((13000,), 120, 120)],
)
def test_dali_s_build_is_the_installed_one_or_suits_the_driver(use_driver, monkeypatch, driver, installed, chosen):
    use_driver(*driver)
    for module in (dali, pins):
        monkeypatch.setattr(module, "version_of", {f"nvidia-dali-cuda{installed}": "1.50.0"}.get)
    package = dali.chosen_build()
    assert package.distribution == f"nvidia-dali-cuda{chosen}"
    dali.require_driver_for(package)
    if installed:
        assert locate("dali", package).version == "1.50.0"
    else:
        assert f"nvidia-nvimgcodec-cu{chosen // 10}" in [pin.name for pin in pins.pins(package)]


def test_dali_for_a_newer_driver_says_what_to_install(use_driver):
    use_driver(12080)
    with pytest.raises(Unavailable, match="need nvidia-dali-cuda120: run `pip uninstall nvidia-dali-cuda130`"):
        dali.require_driver_for(dali.BUILDS[13])
