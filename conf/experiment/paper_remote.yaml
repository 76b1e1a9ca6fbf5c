# The paper's remote study: two whole epochs of RANDOM from local disk, and over links like its AWS and WiFi ones.
common:
  dataset: random
  loader: pytorch,torchdata,webdataset,deeplake,hub,squirrel
  protocol: epochs
  protocol.epochs: 2
  repeats: 3
grids:
  - storage: local,minio
    network: aws,wifi
