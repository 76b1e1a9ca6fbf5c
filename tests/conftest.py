import gc
import logging
import os
import re
import shlex
import signal
import sys
from contextlib import nullcontext
from subprocess import CompletedProcess
from unittest import mock

import pytest

from loaderbench.cli.main import main
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.loaders.registry import adapter_names
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import RunOptions
from loaderbench.sweep.plan import in_rounds
from loaderbench.sweep.sweep import Sweep
from loaderbench.trial.server import LOCK_VARIABLE
from warm_server import WarmHost, share_botocore_models, use_huge_pages

# Nothing in a test may reach beyond loopback, whatever it imports.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    BUGGER_OFF="true",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MINIO_UPDATE="off",
)
# Idle threads of OpenMP and OpenBLAS would spin, on cores that the other pytest workers need.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting imports stays to the end, so the garbage collector need never walk it. Many tests fork it."""
    gc.disable()
    share_botocore_models()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        use_huge_pages()


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the marks
def pytest_collection_modifyitems(items):
    """One worker runs all of a library's tests, so that its fork server starts and its copies are written once."""
    for item in items:
        words = re.findall("[a-z0-9]+", f"{item.path.stem} {item.name}")
        if name := next((name for name in adapter_names() if name in words), None):
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_runtest_setup(item):
    is_slow = item.get_closest_marker("slow") or "ffcv" in item.name  # FFCV compiles each pipeline
    if is_slow and not item.config.getoption("--slow"):
        pytest.skip("It is slow: run `make test ARGS=--slow`")


@pytest.fixture(scope="session", autouse=True)
def own_host_lock(tmp_path_factory):
    """Tests time nothing, so those of parallel workers need not take turns."""
    os.environ[LOCK_VARIABLE] = str(tmp_path_factory.mktemp("lock"))


@pytest.fixture(scope="session", autouse=True)
def quick_compiler(tmp_path_factory):
    """FFCV's code need not be fast here. It is cached apart, where no measurement can come across it."""
    os.environ.update(NUMBA_OPT="0", NUMBA_CACHE_DIR=str(tmp_path_factory.mktemp("numba")))


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def sweep(data_dir):
    """One fork server for all tests, since starting one costs more than most of their trials."""
    with mock.patch("loaderbench.sweep.sweep.Host", WarmHost):
        running = Sweep(RunOptions(repeats=1, timeout_s=120, max_trials=1000, out=None, data_dir=data_dir))
    with running:
        yield running


@pytest.fixture
def results(tmp_path):
    return ResultFolder(tmp_path / "out")


@pytest.fixture
def trials(sweep, results):
    """Run each configuration of these overrides once, on 101 small images unless they say otherwise."""
    groups = Groups()

    def run(overrides, command="run"):
        small = [] if "dataset=" in overrides else ["dataset.samples=101", "dataset.image_size=32"]
        protocol = [] if "protocol" in overrides else ["protocol=epochs"]
        configs, _ = expand(["gpus=0", "batch_size=8", *small, *protocol, *shlex.split(overrides)], True, groups)
        planned = [trial for plan in sweep.plan(configs) for trial in in_rounds(command, [plan], 1)]
        return sweep.run(planned, results)

    return run


@pytest.fixture
def command(sweep, tmp_path, monkeypatch, capsys):
    """The command line, run in `tmp_path`. It stays in this process and shares its fork server, to save seconds."""
    sweep.warm_up()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("loaderbench.sweep.sweep.Host", lambda: nullcontext(sweep.runner.host))
    log, on_termination = logging.getLogger("loaderbench"), signal.getsignal(signal.SIGTERM)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr("sys.excepthook", sys.excepthook)
    yield lambda arguments: CompletedProcess(arguments, main(shlex.split(arguments)), *capsys.readouterr())
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, on_termination)
