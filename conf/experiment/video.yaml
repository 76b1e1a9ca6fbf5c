# Sized for two cores: a race of four loaders, then fewer keyframes, then a small model.
common:
  dataset: random_video
  dataset.samples: 400
  dataset.source_size: 96
  dataset.keyframe_interval: 12
  dataset.frames: 8
  dataset.image_size: 64
  loader: pytorch
  batch_size: 4
  protocol.seconds: 1
  protocol.confirm_s: 4
  repeats: auto
  budget_s: 150
grids:
  - loader: pytorch,torchdata,deeplake
  - loader: webdataset
    loader.shuffle_buffer: 20
  - dataset.keyframe_interval: 96
  - model: video_cnn
