"""The commands that take KEY=VALUE: their arguments and their help."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.storage.secrets import take_secrets

if TYPE_CHECKING:
    from loaderbench.config.groups import Groups

NES = "hydra/sweeper=nes"
DESCRIPTIONS = {
    "run": "Measure one configuration or a sweep, and write the CSVs and the report.",
    "verify": "Audit loaders over whole epochs: ids and content against the source, their randomness, and resuming.",
    "prepare": "Build and upload the data that these configurations read, and measure nothing.",
    "tune": """\
Search for the fastest loader and settings, and write them to best.yaml.

Workers, each loader's own knobs and the optimisations that keep the pixels (decoder, normalize, allocator,
device_prefetch) are searched, except those that you give one value. A key with several values is searched among
those: loader=pytorch,webdataset batch_size=64,128. tune.pipeline=true also tries reduced_decode and dataset.short_side.
The budget: tune.trials=48, tune.minutes=M, tune.memory_mb=MB.
Nothing wins that shuffles clearly worse than the baseline, unless tune.shuffle_quality=Q sets a lower bar.
The gain is against the first loader's defaults, or against your present settings if you give them:
tune.baseline.workers=4 tune.baseline.loader.persistent_workers=false""",
}
_KEYS = """\
keys, with the default first (`loader=NAME --help` lists its knobs, and docs/configuration.md the rest):
  loader      pytorch, and the others of `loaderbench loaders`; custom with loader.factory=file.py:make
  dataset     random, random_photos, random_boxes, cifar10, coco; folder, shards, parquet or yolo with dataset.path
              dataset.path=s3://bucket/prefix is only read; dataset.in_place=true copies nothing; dataset.samples
  workers=2   batch_size=64   gpus (1 where CUDA is present)   ranks (gpus=0 ranks=2 is DDP on CPUs)
  filter      none, paper, or class names: 'filter=[dog,truck]'
  storage     local, minio, s3 (storage.url is WRITTEN TO: copies are uploaded there)
  network     direct, aws, wifi, custom
  model       none, emulated (model.step_ms), resnet18, fasterrcnn, custom
  transform   paper, imagenet, none, custom         decoder   pil, torchcodec, turbojpeg, native
  normalize   host, device                          allocator default, retain
  reduced_decode=true, dataset.short_side=N and device_prefetch=true are further optimisations: see docs/pipeline.md
  protocol    steady (protocol.seconds), epochs (protocol.epochs), cutoff (protocol.batches)
  phase       train, eval (rect)                    sharding  auto, strided, contiguous, rank0
  barrier     bsp, ssp, asp, pbsp, pssp (barrier.staleness, barrier.sample)
  repeats     5, or auto: a race, which ends at a verdict or after budget_s
  demand      the samples/s that one accelerator takes, or mlperf_resnet50_h100; by default that of the model's step
  protocol.confirm_s=20, the longest that a finalist's long run takes; 0 for none
  cache=warm  shuffle=true  seed=0  timeout_s=300  out=FOLDER  data_dir=FOLDER
  experiment  a preset sweep: quick, paper_small, paper_remote, paper"""


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    hydra_overrides: list[str]
    multirun: bool
    groups: "Groups"
    show: bool
    resolve: bool
    command_line: str  # without credentials


def read_arguments(command: str, description: str | None, argv: list[str]) -> Arguments:
    parser = argparse.ArgumentParser(
        f"loaderbench {command}",
        None,
        description,
        _KEYS,
        formatter_class=argparse.RawTextHelpFormatter,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this, and the knobs of the options given")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values given as a,b,c or range(0,4)")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="find options and config.yaml here first")
    parser.add_argument("-cp", "--config-path", type=Path, metavar="DIR", help="the folder of the primary config")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="the primary config, or a file: best.yaml")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print each configuration, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, also print the sweep's keys, such as out")
    argv = take_secrets(argv)
    parsed = parser.parse_intermixed_args(argv)
    if parsed.resolve and not parsed.cfg:
        parser.error("--resolve goes with --cfg job")
    if parsed.help:
        parser.print_help()
        if not parsed.overrides:
            parser.exit()
    from loaderbench.config.groups import (
        Groups,  # after plain help, which does not wait for Hydra
        knobs_help,
    )

    groups = Groups(parsed.config_dir, parsed.config_name, parsed.config_path)
    if parsed.help:
        print(knobs_help(parsed.overrides, groups), end="")
        parser.exit()
    for_hydra = [override for override in parsed.overrides if override.lstrip("+~").startswith(("hydra/", "hydra."))]
    return Arguments(
        overrides=[override for override in parsed.overrides if override not in for_hydra],
        hydra_overrides=for_hydra,
        multirun=parsed.multirun,
        groups=groups,
        show=bool(parsed.cfg),
        resolve=parsed.resolve,
        command_line=shlex.join(["loaderbench", command, *argv]),
    )
