split: null  # train or val; by default the phase's
samples: null  # 5,000 in train, 500 in val
image_size: 64  # in a batch; the images themselves have sides of 160 to 640
seed: 0
