prefetch: 2  # batches per worker
persistent_workers: true
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
