shard_size: 1000  # samples per chunk, roughly; never more than Hub's own 8 MB
shuffle_buffer: 1000  # decoded samples per rank, with workers only; Hub's own 2 GB hold 2,730 of 256x256
