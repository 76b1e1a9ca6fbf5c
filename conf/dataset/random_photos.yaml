split: null  # train or val; by default the phase's
samples: null  # 6,000 in train, 600 in val
image_size: 224  # in a batch; the images themselves are about 500x375
short_side: null  # store the images scaled down to this many pixels, which changes them
seed: 0
