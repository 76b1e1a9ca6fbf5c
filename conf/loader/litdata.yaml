shard_size: 1000  # samples per chunk; its docs suggest chunks of about 64 MB
prefetch: 2  # batches per worker
persistent_workers: true
max_pre_download: 4  # chunks that a worker fetches ahead from remote storage; it raises smaller values itself
item_shuffle_window: 256  # a chunk is shuffled in blocks of this many samples; 0 shuffles it whole
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
