"""Runs an exported model or a saved program on the arrays in a file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT")


def main(arguments: argparse.Namespace) -> None:
    raise NotImplementedError("`ipu-estimator run` is not implemented.")
