"""DALI is a distribution for each major version of CUDA. Any of them runs without a GPU."""

from dataclasses import replace

from loaderbench.errors import Unavailable
from loaderbench.loaders.adapter import Package
from loaderbench.loaders.setup import cuda
from loaderbench.loaders.setup.environments import version_of


def _build(major: int, nvjpeg: str) -> Package:
    return Package(
        f"nvidia-dali-cuda{major}0",
        modules=("nvidia.dali", "nvidia.dali.plugin.pytorch"),
        requirements=(
            "astunparse==1.6.3",
            "gast==0.7.0",
            "libcst==1.10.0",
            "makefun==1.16.0",
            f"nvidia-libnvcomp-cu{major}==5.3.0.16",
            f"nvidia-nvimgcodec-cu{major}==0.9.0.20",
            nvjpeg,
            f"nvidia-nvjpeg2k-cu{major}==0.11.0.51",
            f"nvidia-nvtiff-cu{major}==0.8.0.82",
            "nvtx==0.2.17",
            "optree==0.20.0",
        ),
        # It would downgrade `packaging`, and works without that.
        without_dependencies=(f"nvidia-dali-cuda{major}0==2.4.0",),
        platforms=("linux-x86_64", "linux-aarch64"),
        environment={"AWS_EC2_METADATA_DISABLED": "true"},
    )


BUILDS = {13: _build(13, "nvidia-nvjpeg==13.3.2.43"), 12: _build(12, "nvidia-nvjpeg-cu12==12.4.0.76")}


def chosen() -> Package:
    """The build that is installed, or else the one that suits the driver."""
    installed = [package for package in BUILDS.values() if version_of(package.distribution)]
    package = installed[0] if len(installed) == 1 else _for_driver()
    # It came with its dependencies, and those of another release are not the ones above.
    return replace(package, requirements=()) if package in installed else package


def require_driver_for(package: Package) -> None:
    """The build for CUDA 12 runs under any driver that torch runs under."""
    if (needed := _for_driver()) is BUILDS[12] and package.distribution != needed.distribution:
        raise Unavailable(
            f"{package.distribution} cannot use the GPUs here, which need {needed.distribution}: "
            f"run `pip uninstall {package.distribution}`, then `loaderbench install dali`."
        )


def _for_driver() -> Package:
    driver = cuda.driver()
    return BUILDS[13 if driver is None or driver.runs((13, 0)) else 12]
