"""Fork servers for tests: the product's own, after the imports that nearly every trial of a test would repeat.

A test's trial reads a few dozen samples, so most of its time would go to importing and forking. Tests that start the
command line as a program still get the plain server.
"""

import ctypes
import gc
import importlib
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import botocore.session

from loaderbench.errors import Unavailable
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.setup.environments import locate
from loaderbench.trial import server

COMMON = ("boto3", "pandas", "pyarrow.parquet", "pytest", "s3fs", "loaderbench.api.open_loader")
# These take 1 to 2 s to import, so each has a server that has done it. The other libraries are imported by each trial.
SLOW_TO_IMPORT = ("ffcv", "mosaic")
_MADV_COLLAPSE = 25


class WarmHost(server.Host):
    def server(self, installation, is_second=False):
        modules, start = library_modules(installation), subprocess.Popen

        def start_warm(command, **options):
            python, *_, descriptor = command
            return start([python, "-P", __file__, descriptor, server.__name__, *COMMON, *modules], **options)

        with mock.patch("subprocess.Popen", start_warm):
            return super().server(installation, is_second or modules)  # the flag is only a part of the key


def library_modules(installation):
    """An installation does not say whose it is, and two may be equal, so this also goes by the test's name."""
    for name in SLOW_TO_IMPORT:
        package = find_adapter(name).package
        with suppress(Unavailable):
            if name in os.environ.get("PYTEST_CURRENT_TEST", "") and installation == locate(name, package):
                return package.modules
    return ()


def share_botocore_models():
    """Each session of boto3 would parse S3's description anew, which takes 50 ms, and keep its own 10 MB of it."""
    botocore.session.create_loader = cache(botocore.session.create_loader)
    loader = botocore.session.get_session().get_component("data_loader")
    loader.load_service_model("s3", "service-2", api_version=None)
    loader.load_service_model("s3", "endpoint-rule-set-1", api_version=None)
    loader.load_data_with_path("endpoints")


def use_huge_pages():
    """Move this process's heap to huge pages, which makes a fork and its exit three times as quick (Linux 6.1)."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        if (permissions, inode) == ("rw-p", "0"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


if __name__ == "__main__":
    gc.disable()
    for module in (*server._PRELOADED, *sys.argv[2:]):
        with suppress(ImportError):  # a trial that needs it will say so
            importlib.import_module(module)
    share_botocore_models()
    gc.freeze()
    use_huge_pages()
    server._serve()
