"""`robustkernels info`."""

import argparse

from robustkernels._utils.tables import format_table
from robustkernels.native import build_info

HELP = "Say which kernels were built, and which are in use."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(arguments: argparse.Namespace) -> None:
    print(format_table(list(build_info().items()), "<<"))
