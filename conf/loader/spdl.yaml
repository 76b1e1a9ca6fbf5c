prefetch: 3  # batches in the sink
downloads: 16  # requests under way at once, in threads beside the workers; remote storage only, and 1 with workers=0
upsample_chroma: null  # with its own decoder, by default true: as libjpeg does; false is faster, and shifts colours
search:  # what `tune` tries
  loader.prefetch: [1, 2, 3, 6, 12]
