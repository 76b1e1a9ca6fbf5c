prefetch: 2  # batches per worker
persistent_workers: true
throughput_target_gbps: 10.0  # what the client sizes its pool of connections for
max_attempts: 10  # for each request
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
