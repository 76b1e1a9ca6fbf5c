shard_mb: null  # the most in a chunk, by default 4; there are enough for the readers, and for training they are stored shuffled
shard_size: null  # or this many samples in a chunk, in the dataset's order; roughly, and within 8 MB
shuffle_buffer: 1000  # decoded samples per rank, with workers only; Hub's own 2 GB hold 2,730 of 256x256
