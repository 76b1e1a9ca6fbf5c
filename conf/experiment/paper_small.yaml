# The paper's questions one axis at a time, on small generated data: offline, within half an hour on two cores.
common:
  loader: pytorch,torchdata,webdataset,deeplake,ffcv,hub,squirrel
  dataset: random
  dataset.samples: 16000
  dataset.image_size: 64
  model: emulated
  model.step_ms: 5
  protocol.seconds: 1
  loader.jit_cache: true  # FFCV would spend most of the half hour compiling; its init_s is then too short
  repeats: 3
grids:
  - workers: 0,1,2
  - {batch_size: "16,64,128", model: none}
  - {gpus: 0, ranks: "1,2", workers: 0}
  - {dataset.samples: 4000, protocol: "cutoff,epochs", protocol.epochs: 1}
  # Without workers, whose start would take longer than a filtered epoch.
  - {dataset.samples: 4000, protocol: epochs, protocol.epochs: 1, filter: "none,paper", workers: 0}
  - {dataset: random_boxes, dataset.samples: 200, batch_size: 4, protocol: epochs}
  - {dataset.samples: 200, protocol: epochs, storage: "local,minio", network: "aws,wifi"}
