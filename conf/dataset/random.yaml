split: null  # train or val; by default the phase's
samples: null  # 45,000 in train, 5,000 in val
image_size: 256  # both as generated and in a batch
seed: 0
