"""Measure one configuration or a sweep, and write the CSVs and the report."""

from loaderbench.cli.keys import NES, read_arguments


def main(argv: list[str]) -> int:
    arguments = read_arguments("run", __doc__, argv)
    if NES in arguments.hydra_overrides:
        from loaderbench.cli.tuning import tune

        return tune(arguments)
    from loaderbench.cli.sweeping import sweep  # after the arguments, so that help does not wait for it

    return sweep("run", arguments)
