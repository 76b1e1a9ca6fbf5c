seconds: 3.0
