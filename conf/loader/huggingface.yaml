shard_mb: null  # the most in a Parquet file, by default 64; there are enough for the readers, and for training they are stored shuffled
shard_size: null  # or this many samples in a Parquet file, in the dataset's order
row_group_size: 100  # the most samples in a row group, the unit of reading
streaming: null  # false maps an Arrow file, the default on a local disk; true, the default elsewhere, streams Parquet
reshard: true  # assign row groups, not files, to ranks and workers; a worker without a shard stays idle
shuffle_buffer: 1000  # samples per worker
interleave: 10  # shards that fill a worker's buffer at once (max_buffer_input_shards)
epoch_end_sleep_s: 0.0  # the library's own default sleeps 5 s after each shuffled epoch, to outwait Arrow's threads
prefetch: 2  # batches per worker
persistent_workers: true
spawn_workers: false  # s3fs advises it against hangs after a fork, but then each worker imports torch anew
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
