"""Fixes to a DataLoader's pipeline. They run in the script's processes, with what the script has installed.

plan.py         what is to be done, as plain data
mender.py       applies a plan to a loader, and stops where the dataset changes
samples.py      keeps whole samples, or what a Compose makes before its first random step
decoding.py     keeps decoded files, and decodes JPEGs faster or smaller
transforms.py   runs a Compose in parts, and converts its pixels once for each batch
workers.py      a worker's threads and allocator
store.py        the memory in which things are kept, shared by all workers and ranks
snapshot.py     what a dataset's samples depend on

`handover.py` joins those into the fix.py that users get. `audit.py` decides which fixes are safe for a dataset.
"""
