prefetch: 2  # batches per worker
persistent_workers: true
