"""What an adapter in another package needs. docs/adapters.md builds one."""

from loaderbench.datasets.location import Location
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Field, Row, Schema
from loaderbench.datasets.work import Work
from loaderbench.errors import Unavailable, Unsupported, UsageError
from loaderbench.loaders.adapter import Adapter, Support
from loaderbench.loaders.package import Package
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.indexed import EpochSampler
from loaderbench.loaders.shared.torch_loader import data_loader
from loaderbench.loaders.spec import LoaderSpec

__all__ = [
    "Adapter",
    "EpochSampler",
    "Epochs",
    "Field",
    "LoaderSpec",
    "Location",
    "Manifest",
    "Package",
    "Prepared",
    "Row",
    "Schema",
    "Support",
    "Unavailable",
    "Unsupported",
    "UsageError",
    "Work",
    "data_loader",
]
