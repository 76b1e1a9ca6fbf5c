# `make bench`: four libraries race on photograph-like images, from local disk and from MinIO. The other axes follow.
# Sized for two cores and 2 GB of disk, which holds three formats twice over.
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
  budget_s: 130
  then: axes
grids:
  - storage: local,minio
