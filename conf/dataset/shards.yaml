path: ???  # a WebDataset tar, a folder of them, or a pattern: train-*.tar, train-{000..099}.tar
split: null  # by default the phase's
samples: null  # all
image_size: null  # the images' own where they share one, else 224
skip_bad: false  # leave out unreadable samples instead of refusing them
max_pixels: 100000000  # in one image
