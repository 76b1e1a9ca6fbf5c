# `make bench`: four libraries race on photograph-like images. quick_storage and quick_axes follow.
# The three are sized for two cores: 3 minutes to the decision, 7 in all, and 2 GB of disk.
common:
  dataset: random_photos
  dataset.samples: 2800
  transform: imagenet
  loader: pytorch,torchdata,webdataset,deeplake
  loader.shuffle_buffer: 100  # WebDataset's usual 1,000 a worker would hold most of this data
  batch_size: 32
  demand: mlperf_resnet50_h100
  protocol.seconds: 1
  protocol.confirm_s: 3
  repeats: auto
  budget_s: 78
  then: quick_storage
