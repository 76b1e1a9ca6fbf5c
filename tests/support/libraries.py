"""Skipping what is not installed, unless LOADERBENCH_REQUIRE_ALL says that all must be."""

import os

import pytest

from loaderbench.datasets import extras
from loaderbench.errors import Unavailable
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.setup.environments import has_build, locate
from loaderbench.storage.minio import find_minio


def missing(reason, could_be_here=True):
    (pytest.fail if could_be_here and os.environ.get("LOADERBENCH_REQUIRE_ALL") else pytest.skip)(reason)


def require(name):
    package = find_adapter(name).package
    try:
        return locate(name, package)
    except Unavailable as error:
        return missing(str(error), has_build(package))


def require_minio():
    if find_minio() is None:
        missing("MinIO is not installed: run `loaderbench install minio`")


def lacking(extra):
    """Why a modality cannot run here, if it cannot."""
    try:
        return extra in extras.EXTRAS and extras.require_extra(extra)
    except Unavailable as error:
        return str(error)


def require_extra(*names):
    for reason in filter(None, map(lacking, names)):
        missing(reason)
