import json
import shutil
import subprocess
import sys
from functools import cache

import pytest

import offline
from libraries import lacking, missing, require, require_extra, require_minio
from loaderbench import conformance
from loaderbench.datasets.extras import EXTRAS
from loaderbench.datasets.modality import MODALITIES, find_modality
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.storage.minio import find_minio

UNSHARE = ["unshare", "--map-root-user", "--net"]
LIBRARIES = [pytest.param(name, marks=[pytest.mark.slow] * (name != "pytorch")) for name in adapter_names()]


@cache
def has_namespaces():
    return bool(shutil.which("unshare")) and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module", params=LIBRARIES)
def audited(request, tmp_path_factory):
    name = request.param
    require(name)
    if not find_adapter(name).supports.local:
        require_minio()
    parts = [part for part in conformance.PARTS if part != "remote" or find_minio()]
    prefix, where = (UNSHARE, "namespace") if has_namespaces() else ([], "here")
    folder, modalities = tmp_path_factory.mktemp(name), ",".join(each for each in MODALITIES if not lacking(each))
    command = [*prefix, sys.executable, offline.__file__, where, name, folder, modalities, *parts]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) | {"name": name}


def test_it_conforms(audited):
    assert audited["failures"] == []
    require_minio()  # without it the remote part was left out, which is no pass


@pytest.mark.parametrize("modality", EXTRAS)
def test_it_carries_what_it_declares_on_two_ranks_and_over_minio(audited, modality):
    """A case may be declined, which must not pass for support."""
    require_extra(modality)
    require_minio()
    supports, unit = find_adapter(audited["name"]).supports, find_modality(modality).unit
    passed = {(ranks, storage) for own, ranks, storage in audited["passed"] if own == unit}
    if not supports.carries(modality) or (audited["name"], modality) == ("s3torch", "text"):  # no object for each
        assert not passed
    elif not supports.remote:
        assert passed == {(1, "local"), (2, "local")}
    else:
        home = "local" if supports.local else "minio"
        assert passed == {(1, home), (2, "minio")}


def test_it_reaches_for_nothing_beyond_its_storage(audited):
    if audited["attempts"] is None:
        missing("This machine allows no network namespace", could_be_here=False)
    assert audited["attempts"] == 0
