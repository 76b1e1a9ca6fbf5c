import json
import shutil
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from hosting import files_of, put, wheel
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.loaders.setup import environments


def listed(host):
    return {library["name"]: library for library in json.loads(host.loaderbench("loaders", "--json").stdout)}


def test_a_library_that_fits_is_installed_here_and_only_once(host):
    wheel(host.wheels, "fits", "1.0")
    wheel(host.wheels, "fits", "2.0")
    assert host.loaderbench("install", "fits").returncode == 0
    assert host.evaluate("import fits; print(fits.__version__)") == "1.0"
    assert not host.environments()
    shutil.rmtree(host.wheels)
    again = host.loaderbench("install", "fits")
    assert again.returncode == 0
    assert "fits 1.0 is already installed" in again.stderr


def test_the_users_own_version_stays(host):
    put(host.prefix, files_of("fits", "0.9"))
    wheel(host.wheels, "fits", "1.0")
    assert host.loaderbench("install", "fits").returncode == 0
    assert listed(host)["fits"]["version"] == "0.9"


@pytest.mark.parametrize(("name", "wanted"), [("greedy", "numpy"), ("clashes", "torch")])
def test_torch_and_numpy_are_never_replaced(host, name, wanted):
    wheel(host.wheels, name, "1.0", [f"{wanted}==0.0.1"])
    wheel(host.wheels, wanted, "0.0.1")
    done = host.loaderbench("install", "--if-possible", name)
    assert done.returncode == 1
    assert f"Could not install {name}" in done.stderr
    assert f"{wanted}=={metadata.version(wanted)}" in done.stderr
    assert not list(host.prefix.rglob(f"{wanted}.py"))


def test_a_library_that_clashes_gets_an_environment_that_borrows_the_rest(host):
    wheel(host.wheels, "clashes", "1.0", ["numpy==0.0.1", "torch"])
    wheel(host.wheels, "numpy", "0.0.1")
    assert host.loaderbench("install", "clashes").returncode == 0
    (environment,) = host.environments()
    code = """
import importlib.util, clashes, loaderbench.errors as ours, numpy
print(numpy.__version__, importlib.util.find_spec("torch").origin, ours.__file__)
"""
    torch = metadata.distribution("torch").locate_file("torch/__init__.py")
    ours = sys.modules["loaderbench.errors"].__file__
    assert host.evaluate(code, environments.interpreter(environment)) == f"0.0.1 {torch} {ours}"
    assert list(environment.rglob("clashes.*.pyc"))
    assert host.evaluate("import numpy; print(numpy.__version__)") == metadata.version("numpy")
    assert listed(host)["clashes"]["version"] == "1.0"


@pytest.mark.slow
def test_a_half_made_environment_does_not_count_and_the_cache_stands_in_for_the_prefix(host):
    (host.prefix / "share").write_text("not a folder, so that not even root can write beneath it")
    cache = host.variables["XDG_CACHE_HOME"]
    wheel(host.wheels, "fits", "1.0")
    assert host.loaderbench("install", "halfway").returncode == 1
    assert not host.environments(cache)
    assert "loaderbench install halfway" in listed(host)["halfway"]["remedy"]
    wheel(host.wheels, "halfway", "1.0")
    assert host.loaderbench("install", "halfway").returncode == 0
    assert len(host.environments(cache)) == 1
    assert listed(host)["halfway"]["available"]


def test_pip_gets_the_packages_variables_and_skips_the_dependencies_it_is_told_to(host, tmp_path):
    wheel(tmp_path / "other", "fits", "1.0")
    wheel(tmp_path / "other", "elsewhere", "1.0", ["nowhere"])
    host.variables["OTHER_WHEELS"] = (tmp_path / "other").as_uri()
    assert host.loaderbench("install", "elsewhere").returncode == 0
    assert host.evaluate("import elsewhere, fits; print(elsewhere.__version__)") == "1.0"


@pytest.mark.parametrize(
    ("options", "status", "verb"), [([], 1, "Could not install"), (["--if-possible"], 0, "Skipped")]
)
def test_what_this_machine_cannot_build_is_explained(host, options, status, verb):
    done = host.loaderbench("install", *options, "alien", "needy", "pytorch")
    assert done.returncode == status
    assert f"{verb} alien: alien has no build for {sys.platform}" in done.stderr
    assert f"{verb} needy: It needs a kiln: run `sudo apt-get install kiln`." in done.stderr
    assert "is already installed" in done.stderr


def test_a_wrong_name_installs_nothing(host):
    wheel(host.wheels, "fits", "1.0")
    done = host.loaderbench("install", "fits", "squirel")
    assert done.returncode == 2
    assert "did you mean squirrel" in done.stderr
    assert not list(host.prefix.rglob("fits.py"))


@pytest.mark.parametrize("name", adapter_names())
def test_pins_are_exact(name):
    package = find_adapter(name).package
    pins = [Requirement(text) for text in (*package.requirements, *package.without_dependencies)]
    assert [[each.operator for each in pin.specifier] for pin in pins] == [["=="]] * len(pins)
    assert not pins or package.distribution in [pin.name for pin in pins]
