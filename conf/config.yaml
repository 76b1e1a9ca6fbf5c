defaults:
  - loader: pytorch
  - dataset: random
  - model: none
  - transform: paper
  - protocol: steady
  - storage: local
  - network: direct
  - barrier: bsp
  - _self_

workers: 2  # per rank
batch_size: 64  # per rank
gpus: null  # 1 where torch can use a GPU, else 0
ranks: null  # max(gpus, 1)
filter: none  # none, paper, or class names: [dog,truck]
decoder: null  # the library's own (native) where its guide uses it, else pil; or torchcodec, turbojpeg
normalize: null  # host; or device: loaders hand over uint8, and the step converts it
reduced_decode: null  # true decodes large JPEGs at 1/2 to 1/8 of their size, which changes pixels
device_prefetch: null  # true copies batches to the GPU on a side stream
allocator: null  # default; or retain: glibc keeps the memory that a batch has freed
phase: train
sharding: auto
rect: false
bucketing: null  # true batches text or audio of similar length together
cache: warm
shuffle: true
seed: 0

repeats: 5  # or auto: a race, which ends when it has a verdict
budget_s: null  # for the rounds and long runs; by default 27 s for each configuration of a race, else no limit
then: null  # a preset to run next, into the same folder, once this sweep's answer is printed
protocol.confirm_s: 20.0  # the longest that a finalist's long run takes; 0 for none
slices: true  # let the trials of a round take turns in short slices, where that adds no bias
demand: null  # the samples/s that one accelerator takes, or mlperf_resnet50_h100; by default that of the model's step
timeout_s: 300.0  # without progress
max_trials: 10000
out: null  # a new dated folder under results/
data_dir: null  # the user's cache folder
