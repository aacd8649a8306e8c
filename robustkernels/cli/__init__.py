"""The command line: argument parsing and display only."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from robustkernels.cli import attack, demo, evaluate, export, info, reproduce, train
from robustkernels.native import __version__

_COMMANDS = {
    "demo": demo,
    "train": train,
    "evaluate": evaluate,
    "attack": attack,
    "export": export,
    "reproduce": reproduce,
    "info": info,
}
_INTERRUPTED = 130  # what shells report for Ctrl-C


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A command's `add_flags` adds those that depend on its other words."""
        if add_flags := self.get_default("add_flags"):
            try:
                add_flags(args)
            except (OSError, ValueError) as error:
                self.exit(1, f"{self.prog}: error: {error}\n")
        return super().parse_known_args(args, namespace)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="robustkernels", description="Train and attack classifiers on fused kernels."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, ValueError, FloatingPointError, ImportError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
