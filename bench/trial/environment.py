"""How a trial's processes are set up: kept from calling out, and with the allocator that was asked for."""

import ctypes
import os
import platform
from urllib.parse import urlsplit

from loaderbench.datasets.location import S3Access, is_loopback, users_proxy
from loaderbench.loaders.adapter import Package

_NOWHERE = "http://127.0.0.1:9"  # the discard port, on which nothing listens
_LOOPBACK = "localhost,127.0.0.1,::1"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
MALLOC_SETTINGS = (("MALLOC_TRIM_THRESHOLD_", _M_TRIM_THRESHOLD, 2**31 - 1), ("MALLOC_MMAP_MAX_", _M_MMAP_MAX, 0))
ENVIRONMENT = {name: str(value) for name, _, value in MALLOC_SETTINGS}  # the same settings, for spawned processes


def contained(package: Package, access: S3Access | None) -> dict[str, str]:
    """Credentials were resolved by the sweep, so no library has a reason to look for its own."""
    environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        **package.environment,
        **(access.environment() if access else {}),
    }
    if access and not access.endpoint:  # the default profile's endpoint_url is not the chosen profile's
        environment["AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"] = "true"
    urls = sorted(access.urls()) if access and package.calls_home else []
    if package.calls_home and not any(map(users_proxy, urls)):
        hosts = dict.fromkeys(urlsplit(url).hostname for url in urls)
        direct = ",".join([_LOOPBACK, *(f"{host},.{host}" for host in hosts)])
        proxies = {"http_proxy": _NOWHERE, "https_proxy": _NOWHERE, "all_proxy": _NOWHERE, "no_proxy": direct}
        environment |= proxies | {name.upper(): value for name, value in proxies.items()}
    elif access and is_loopback(access.endpoint):
        environment |= {"http_proxy": "", "HTTP_PROXY": ""}  # not every client heeds no_proxy
    return environment


def can_retain() -> bool:
    return platform.libc_ver()[0] == "glibc"


def retain() -> None:
    """Make glibc keep the memory that a batch frees, or the next faults it in again. Workers follow, spawned or not."""
    os.environ.update(ENVIRONMENT)
    for name, parameter, value in MALLOC_SETTINGS:
        if not ctypes.CDLL(None).mallopt(parameter, value):
            raise OSError(f"The allocator refused the equivalent of {name}={value}")
