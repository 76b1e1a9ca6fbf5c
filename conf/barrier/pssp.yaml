staleness: 4  # steps that a rank may be ahead
sample: 10  # peers that a rank looks at
