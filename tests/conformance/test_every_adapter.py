import json
import shutil
import subprocess
import sys
from functools import cache

import pytest

import offline
from libraries import missing, require, require_minio
from loaderbench import conformance
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.storage.minio import find_minio

UNSHARE = ["unshare", "--map-root-user", "--net"]
LIBRARIES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in adapter_names()]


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
    command = [*prefix, sys.executable, "-P", offline.__file__, where, name, tmp_path_factory.mktemp(name), *parts]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_it_conforms(audited):
    assert audited["failures"] == []
    require_minio()  # without it the remote part was left out, which is no pass


def test_it_reaches_for_nothing_beyond_its_storage(audited):
    if audited["attempts"] is None:
        missing("This machine allows no network namespace", could_be_here=False)
    assert audited["attempts"] == 0
