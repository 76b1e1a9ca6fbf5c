path: ???  # PATH/CLASS/image.jpg, PATH/train/CLASS/image.jpg, or images straight in PATH
split: null  # by default the phase's
samples: null  # all
image_size: null  # the images' own where they share one, else 224
skip_bad: false  # leave out unreadable images instead of refusing them
max_pixels: 100000000  # in one image
