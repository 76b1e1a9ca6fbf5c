path: null  # download it; or cifar-10-binary.tar.gz, or the folder that it unpacks to
split: null  # train or val; by default the phase's
samples: null  # 45,000 in train, 5,000 in val
image_size: 32
