sample: 10  # peers that a rank looks at
