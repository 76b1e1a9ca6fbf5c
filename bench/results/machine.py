"""What machine a number came from. Results are never pooled across machines."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from loaderbench.cores import usable_cores
from loaderbench.datasets.cache import digest
from loaderbench.loaders.setup import cuda

_PACKAGES = ("loaderbench", "torch", "torchvision", "numpy", "pillow", "boto3")


@cache
def describe_machine() -> dict[str, Any]:
    """The id covers the hardware and not the host's name, so identical nodes of a cluster count as one machine."""
    hardware = {
        "cpu": _cpu_name(),
        "usable_cores": usable_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": gpu_names(),
        "architecture": platform.machine(),
    }
    return {
        "machine_id": digest(hardware)[:8],
        **hardware,
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "versions": {name: metadata.version(name) for name in _PACKAGES},
    }


def gpu_names() -> list[str]:
    """The visible CUDA devices, whether or not torch can use them."""
    return list(driver.gpus) if (driver := cuda.driver()) else []


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
