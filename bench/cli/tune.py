"""Search for the fastest loader and settings, and write them to best.yaml.

Workers, each loader's own knobs and the optimisations that keep the pixels (decoder, normalize, allocator,
device_prefetch) are searched, except those that you give one value. A key with several values is searched among
those: loader=pytorch,webdataset batch_size=64,128. tune.pipeline=true also tries reduced_decode and dataset.short_side.
The budget: tune.trials=48, tune.minutes=M, tune.memory_mb=MB.
Nothing wins that shuffles clearly worse than the baseline, unless tune.shuffle_quality=Q sets a lower bar.
The gain is against the first loader's defaults, or against your present settings if you give them:
tune.baseline.workers=4 tune.baseline.loader.persistent_workers=false"""

from loaderbench.cli.keys import read_arguments


def main(argv: list[str]) -> int:
    arguments = read_arguments("tune", __doc__, argv)
    from loaderbench.cli.tuning import tune  # after the arguments, so that help does not wait for it

    return tune(arguments)
