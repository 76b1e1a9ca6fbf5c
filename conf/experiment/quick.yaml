# Every axis once, within five minutes on two cores: a baseline, then one change at a time.
common:
  dataset: random
  dataset.samples: 16000
  dataset.image_size: 64
  loader: pytorch,torchdata,webdataset,deeplake
  batch_size: 32
  protocol.seconds: 1
  repeats: 3
grids:
  - workers: 0,2
  - batch_size: 128
  - filter: "[0,1,2,3,4,5,6,7]"
  - model: emulated
    model.step_ms: 10
  - loader: pytorch,webdataset
    gpus: 0
    ranks: 1,2
    workers: 0
  - loader: pytorch,webdataset
    dataset.samples: 1000
    storage: local,minio
    protocol: epochs
    protocol.epochs: 1
