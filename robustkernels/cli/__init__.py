"""The command line: argument parsing and display only."""

import argparse
import os
import re
import sys
import sysconfig
import traceback
import warnings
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
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.HELP, description=command.HELP)
        # argparse would take -1/2, -1e-3 and -inf for flags.
        vars(subparser)["_negative_number_matcher"] = re.compile(r"-(\.?\d|inf$)")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if arguments.traceback:
            raise
        _say("error", _described(error))
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _say(kind: str, message: str) -> None:
    print(f"robustkernels: {kind}: {' '.join(message.split())}", file=sys.stderr)


def _described(error: Exception) -> str:
    """With the line of the user's own code that it came from, if any."""
    libraries = ("<", os.path.dirname(os.path.dirname(__file__)), sysconfig.get_path("stdlib"))
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    own = [
        frame
        for frame in frames
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    if isinstance(error, OSError | ValueError | TypeError | FloatingPointError | ImportError):
        return f"{error}{place}"
    return f"{type(error).__name__}: {error}{place}. For more, run robustkernels --traceback ..."
