# Every library on images that cost what ImageNet's do. The S3 connector reads only S3, so it has a race of its own.
common:
  dataset: random_photos
  transform: imagenet
  batch_size: 32
  loader.jit_cache: true  # or FFCV would compile for most of each round; its init_s is then too short
  demand: mlperf_resnet50_h100
  repeats: auto
  budget_s: 720
grids:
  - loader: glob(*,exclude=[custom,s3torch])
  - loader: pytorch,s3torch,webdataset
    storage: minio
    storage.count: false  # the proxy would take CPU from the loaders; the network interface still counts the bytes
