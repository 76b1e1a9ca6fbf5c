"""`loaderbench profile`: whether a user's training script waits for its data. `run.py` ties the four parts together.

recorder/    runs inside the script's processes, and writes what it sees into a scratch folder
fixes/       runs there too, under `--try` and `--apply`, and speeds up the loader
session/     runs beside the script: reads that folder, stops the script, and directs the race of `--try`
analysis/    turns the finished session into a `Profile` (`fields.py`), and renders that as text and as a page
"""
