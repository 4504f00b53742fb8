"""Says whether programs on the CPU use the native kernels, and why."""

import argparse

from ipu_ops import extend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--build", action="store_true", help="compile the kernels first, with $CXX or c++"
    )


def main(arguments: argparse.Namespace) -> None:
    if arguments.build:
        extend.build_kernels()
    route = extend.cpu_route()
    how = f"the tuned route, with {route.name} kernels" if route.library else "the portable route"
    print(f"Programs on the CPU take {how}, because {route.reason}.")
