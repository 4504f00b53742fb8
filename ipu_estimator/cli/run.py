"""Runs an exported model or a saved program on the arrays or columns in a file."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_ops.export import (
    is_table_file,
    load_exported,
    positional,
    read_arrays,
    read_columns,
    write_arrays,
)
from ipu_ops.files import AnyPath, as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="an export's folder or .ipu_bin file")
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        help="an .npz file of arrays, by name or in order, or a .csv or .parquet file",
    )
    parser.add_argument(
        "--output", metavar="FILE", help="for all the results: .npz, or JSON in .data"
    )


def main(arguments: argparse.Namespace) -> None:
    inputs = as_path(arguments.inputs, "--inputs") if arguments.inputs else None
    output = as_path(arguments.output, "--output") if arguments.output else None
    if output:
        _check_output(output, inputs)
    model = load_exported(arguments.export)
    results = _call(model, inputs) if inputs else model()

    if isinstance(results, Mapping):
        results = list(results.values())
    flat = results if isinstance(results, list) else [results]
    named = dict(zip(map(str, model.outputs), flat, strict=True))
    if output:
        write_arrays(output, named)
    for name, array in named.items():
        values = np.array2string(array.ravel(), threshold=8, max_line_width=200)
        print(f"{name}: {array.dtype}{list(array.shape)} {values}")


def _call(model: Any, inputs: AnyPath) -> Any:
    if is_table_file(inputs):
        return model(read_columns(inputs, {name: x.dtype for name, x in model.inputs.items()}))
    arrays = read_arrays(inputs)
    is_ordered = list(arrays) == positional(len(arrays))
    is_single = len(arrays) == 1 and list(model.inputs) == positional(1)
    return model(*arrays.values()) if is_ordered or is_single else model(arrays)


def _check_output(output: AnyPath, inputs: AnyPath | None) -> None:
    if output.suffix not in (".npz", ".data", ".json"):
        raise ValueError(f"--output must end in .npz, or in .data or .json for JSON, got {output}.")
    is_input = inputs and output.resolve() == inputs.resolve()
    binary = output.with_name(f"{output.name.removesuffix('.json')}.ipu_bin")
    if is_input or (output.suffix == ".json" and binary.exists()):
        what = "the inputs" if is_input else "part of an export"
        raise ValueError(f"--output would replace {output}, which is {what}. Name another file.")
