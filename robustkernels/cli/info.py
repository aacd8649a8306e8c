"""`robustkernels info`."""

import argparse

from robustkernels.cli.table import print_table
from robustkernels.native import build_info

HELP = "Say which kernels were built, and which are in use."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(arguments: argparse.Namespace) -> None:
    print_table(list(build_info().items()), "<<")
