shard_mb: null  # the most in a shard, by default 64; there are enough for the readers
shard_size: null  # or this many samples in a shard, in the dataset's order; within 64 MB
shuffle_algo: py1e  # or py1br, py1s, py2s, naive
shuffle_buffer: 4000000  # its shuffle_block_size, in samples: it holds none, but fetches every shard that a block touches
predownload: 8  # batches per worker whose shards are fetched ahead
prefetch: 2  # batches per worker
persistent_workers: true
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
