"""What runs inside the script's processes: on its Python (3.10 or later), and with the standard library alone.

`hooks.py` is the way in. The profiler's own process shares only the scratch folder of `channel.py` with these modules.
"""
