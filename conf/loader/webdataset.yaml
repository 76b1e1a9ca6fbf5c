shard_size: 500  # samples per tar; with fewer shards than workers, every worker reads them all
shuffle_buffer: 1000  # encoded samples per worker
prefetch: 2  # batches per worker
persistent_workers: true
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
