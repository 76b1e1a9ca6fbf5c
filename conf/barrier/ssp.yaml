staleness: 4  # steps that a rank may be ahead
