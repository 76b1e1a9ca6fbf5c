method: process  # or thread
prefetch: 2  # batches per worker, beside the two that the mapper holds for each
in_order: true  # false lets a finished batch overtake a slow one, when shuffling
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
  loader.method: [process, thread]
