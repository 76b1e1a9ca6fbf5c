from loaderbench.cores import CoreTimes
from loaderbench.processes import cpu_seconds
from loaderbench.processes import tree as own_tree

__all__ = ["CoreTimes", "cpu_seconds", "own_tree"]
