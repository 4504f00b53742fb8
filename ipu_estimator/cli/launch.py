"""Runs a script as the workers of one job."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script")


def main(arguments: argparse.Namespace) -> int:
    raise ValueError("launch is not built yet.")
