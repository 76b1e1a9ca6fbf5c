epochs: 2
