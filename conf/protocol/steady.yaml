seconds: 3.0
warmup_s: null  # a sixth of seconds
