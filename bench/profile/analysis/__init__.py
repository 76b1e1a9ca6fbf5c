"""`summary.py` makes a `Profile` of a finished session. `answer.py` and `page.py` render it, and read nothing else."""
