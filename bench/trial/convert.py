"""The task that writes a library's format."""

from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.registry import find_adapter
from loaderbench.trial.job import ConversionJob, Outcome
from loaderbench.trial.opening import import_library
from loaderbench.trial.rank import RankContext


def run(job: ConversionJob, context: RankContext) -> Outcome:
    loader = job.config.loader
    adapter = find_adapter(loader.name, loader.knobs.get("adapter"))
    import_library(adapter)
    native = {"native": True} if job.config.decoder == "native" and adapter.native_format else {}
    adapter.write(Prepared.open(job.prepared), job.folder, {**loader.knobs, **native})
    return Outcome()
