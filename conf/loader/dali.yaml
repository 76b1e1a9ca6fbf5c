prefetch: 2  # the pipeline's prefetch_queue_depth: finished batches, for all threads together
reader_prefetch: 1  # the reader's own: batches of encoded images
mmap: true  # DALI recommends false on network file systems
hw_decoder_load: 0.65  # on a GPU with a JPEG engine, that engine's share of the images
search:  # what `tune` tries
  loader.prefetch: [1, 2, 4, 8]
  loader.reader_prefetch: [1, 2, 4]
  decoder: [pil]  # it has its own
