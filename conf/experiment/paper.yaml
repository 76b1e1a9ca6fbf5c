# The paper's full grid. Its modes are one GPU, two GPUs, and filtering; each is run with and without the model.
common:
  loader: pytorch,torchdata,webdataset,deeplake,ffcv,hub,squirrel
  workers: 0,1,2
  repeats: 3
grids:
  - {dataset: "random,cifar10", batch_size: "16,64,128", model: "none,resnet18", filter: "none,paper"}
  - {dataset: "random,cifar10", batch_size: "16,64,128", model: "none,resnet18", ranks: 2}
  - {dataset: coco, batch_size: "1,2,4", model: "none,fasterrcnn", filter: "none,paper"}
  - {dataset: coco, batch_size: "1,2,4", model: "none,fasterrcnn", ranks: 2}
  # A filtered epoch has no room for a steady window, so the cost of filtering is seen over whole epochs.
  - {dataset: "random,cifar10", workers: 2, protocol: epochs, protocol.epochs: 1, filter: "none,paper"}
  # Its check of the 10-batch cutoff against whole epochs.
  - {dataset: random, workers: 2, model: resnet18, protocol: "cutoff,epochs", protocol.epochs: 1}
  # Its remote study, as in paper_remote.
  - {dataset: random, workers: 2, protocol: epochs, storage: "local,minio", network: "aws,wifi"}
