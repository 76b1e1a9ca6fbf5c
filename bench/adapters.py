"""What an adapter in another package needs. docs/adapters.md builds one."""

from loaderbench.datasets.location import Location
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Field, Row, Schema, Work
from loaderbench.errors import Unavailable, Unsupported, UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Package, Support
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.torch_loader import EpochSampler, data_loader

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
