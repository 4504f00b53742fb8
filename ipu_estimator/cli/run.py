"""Runs an exported model or a saved program on the arrays in a file."""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ipu_ops.export import load_exported, positional, read_arrays, write_arrays
from ipu_ops.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="an export's folder or .ipu_bin file")
    parser.add_argument(
        "--inputs", type=Path, metavar="FILE", help="an .npz file of arrays, by name or in order"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="for all the results: .npz, or JSON in .data"
    )


def main(arguments: argparse.Namespace) -> None:
    if output := arguments.output:
        _check_output(output, arguments.inputs)
    model = load_exported(arguments.export)
    arrays = read_arrays(arguments.inputs) if arguments.inputs else {}
    is_ordered = list(arrays) == positional(len(arrays))
    is_single = len(arrays) == 1 and list(model.inputs) == positional(1)
    results = model(*arrays.values()) if is_ordered or is_single else model(arrays)

    if isinstance(results, Mapping):
        results = list(results.values())
    flat = results if isinstance(results, list) else [results]
    named = dict(zip(map(str, model.outputs), flat, strict=True))
    if output:
        write_arrays(output, named)
    for name, array in named.items():
        values = np.array2string(array.ravel(), threshold=8, max_line_width=200)
        print(f"{name}: {array.dtype}{list(array.shape)} {values}")


def _check_output(output: Path, inputs: Path | None) -> None:
    if output.suffix not in (".npz", ".data", ".json"):
        raise ValueError(f"--output must end in .npz, or in .data or .json for JSON, got {output}.")
    local_path("--output", output)
    is_input = inputs and output.resolve() == inputs.resolve()
    if is_input or (output.suffix == ".json" and output.with_suffix(".ipu_bin").exists()):
        what = "the inputs" if is_input else "part of an export"
        raise ValueError(f"--output would replace {output}, which is {what}. Name another file.")
