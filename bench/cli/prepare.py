"""Build and upload the data that these configurations read, and measure nothing."""

from loaderbench.cli.keys import read_arguments


def main(argv: list[str]) -> int:
    arguments = read_arguments("prepare", __doc__, argv)
    from loaderbench.cli.sweeping import sweep  # after the arguments, so that help does not wait for it

    return sweep("prepare", arguments)
