# Four libraries along each axis, one change at a time, on the data of `quick`.
# A set number of rounds gives narrower intervals than a race of as many, which must allow for stopping early.
common:
  dataset: random_photos
  dataset.samples: 2800
  transform: imagenet
  loader: pytorch,torchdata,webdataset,deeplake
  loader.shuffle_buffer: 100
  batch_size: 32
  demand: mlperf_resnet50_h100
  protocol.seconds: 0.4  # unlike `quick`'s, so that these trials are not pooled with its race
  protocol.confirm_s: 0
  repeats: 6
  budget_s: 205
grids:
  - batch_size: 8,32,64  # above 64, an epoch has no room for torchdata's steady window
  - workers: 0,1,2
  - {gpus: 0, ranks: "1,2", workers: 1}  # two workers in all, which two cores can run
  - {model: emulated, model.step_ms: 17.92}  # the demand's step, for 32 images
  - filter: "[0,1,2,3,4,5,6,7,8,9]"  # half of the classes
