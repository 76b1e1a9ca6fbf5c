shard_mb: null  # the most in a chunk, by default 64; there are enough for the readers, and for training they are stored shuffled
shard_size: null  # or this many samples in a chunk, in the dataset's order
prefetch: 2  # batches per worker
persistent_workers: true
max_pre_download: 4  # chunks that a worker fetches ahead from remote storage; it raises smaller values itself
item_shuffle_window: null  # shuffles a chunk in blocks of this many; by default 256, and 0 (whole) with its own decoder
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
