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
    data = Prepared.open(job.prepared)
    layout = adapter.layout(job.config.keys(), int(data.manifest.nbytes.sum()))
    adapter.write(data, job.folder, {**loader.knobs, **layout})
    return Outcome()
