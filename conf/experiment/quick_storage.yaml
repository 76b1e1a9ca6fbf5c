# The libraries of `quick` on local disk and on MinIO.
# A whole epoch is timed, since a library that reads far ahead would fill a short window with bytes fetched before it.
defaults: [quick, _self_]
common:
  dataset.samples: 640
  protocol: epochs
  protocol.epochs: 1
  storage: local,minio
  repeats: 4
  budget_s: 65
  then: quick_axes
