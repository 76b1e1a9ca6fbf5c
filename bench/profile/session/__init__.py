"""What runs beside the script. It imports NumPy and SciPy only once that has stopped, so as not to take its cores."""
