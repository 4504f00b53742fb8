"""The `ipu-estimator` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ipu_ops import errors

_COMMANDS = ("inspect", "kernels", "launch", "python", "report", "run", "serve")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ipu-estimator")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    match words := list(sys.argv[1:] if argv is None else argv):
        case ["python", *rest] if rest[:1] not in (["-h"], ["--help"]):
            arguments = parser.parse_args(["python"])
            arguments.words = rest  # argparse would take options that are the program's.
        case _:
            arguments = parser.parse_args(words)
    try:
        return arguments.main(arguments) or 0
    except (errors.OpError, ImportError, OSError, TypeError, ValueError) as error:
        parser.exit(1, f"ipu-estimator: {error}\n")
