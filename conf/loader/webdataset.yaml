shard_mb: null  # the most in a tar, by default 64; there are enough for the readers, and for training they are stored shuffled
shard_size: null  # or this many samples in a tar, in the dataset's order
shuffle_buffer: 1000  # encoded samples per worker
prefetch: 2  # batches per worker
persistent_workers: true
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
