"""Shows the checkpoints, scalar summaries and evaluation results in a model directory."""

import argparse
import contextlib
import math
import shlex
from collections.abc import Callable
from pathlib import Path

from ipu_estimator import weights
from ipu_estimator.checkpoints.listing import LISTING
from ipu_estimator.checkpoints.sources.finding import as_source, open_source
from ipu_estimator.cli.reading import RunContents, as_json, json_files, read_run
from ipu_estimator.cli.report import is_report
from ipu_estimator.cli.tables import as_tables, printable
from ipu_ops.files import AnyPath, as_path, local_path, names_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a folder or URL, only read")
    parser.add_argument("--json", action="store_true", help="print every point, as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="also draw the scalars and evaluations"
    )
    parser.add_argument(
        "--weights",
        nargs="?",
        const=True,
        metavar="FILE.safetensors",
        help="instead, list the weights of MODEL_DIR, a checkpoint, a safetensors file or an Orbax "
        "tree, or write them to a file",
    )


def main(arguments: argparse.Namespace) -> None:
    if arguments.weights is None:
        _show_run(arguments)
    elif arguments.json or arguments.plot:
        raise ValueError("--weights cannot be combined with --json or --plot.")
    elif arguments.weights is True:
        _show_weights(arguments.model_dir)
    else:
        weights.save(arguments.model_dir, arguments.weights)


def _show_weights(path: str) -> None:
    source = open_source(as_source("MODEL_DIR", path), together=False)
    arrays = {name: source.snapshot.variables[name].array for name in sorted(source.weights)}
    types = [f"{array.dtype}{list(array.shape)}" for array in arrays.values()]
    width = max(map(len, types), default=0)
    for name, kind in zip(arrays, types, strict=True):
        print(f"{kind:{width}}  {printable(name)}")
    print(f"{sum(math.prod(x.shape) for x in arrays.values()):,} numbers in {len(arrays)} arrays")


def _show_run(arguments: argparse.Namespace) -> None:
    model_dir = as_path(arguments.model_dir, "MODEL_DIR")
    save_plot = _plotter(arguments.plot, model_dir) if arguments.plot else None
    run = read_run(model_dir)
    print(as_json(run) if arguments.json else as_tables(run))
    if not arguments.json and _has_reports(model_dir):
        print(
            f"\nFor its reports of memory and time, run: ipu-estimator report {_quoted(model_dir)}"
        )
    if not (arguments.json or run.scalars or (model_dir / LISTING).exists()):
        for folder in filter(_is_run, (model_dir / name for name in sorted(names_in(model_dir)))):
            print(f"For a run inside it, try: ipu-estimator inspect {_quoted(folder)}")
    if save_plot:
        save_plot(run, arguments.plot)


def _quoted(folder: AnyPath) -> str:
    return printable(shlex.quote(str(folder)))


def _is_run(folder: AnyPath) -> bool:
    with contextlib.suppress(OSError):
        return (folder / LISTING).is_file()
    return False


def _has_reports(folder: AnyPath) -> bool:
    with contextlib.suppress(OSError):
        files = [*json_files(folder / "reports"), *json_files(folder)]
        return any(path.is_file() and is_report(path) for path in files)
    return False


def _plotter(path: Path, model_dir: AnyPath) -> Callable[[RunContents, Path], None]:
    local_path("--plot", path)
    if path.suffix.lower() != ".png":
        raise ValueError(f"--plot must end in .png, got {path}.")
    if model_dir.resolve() in path.resolve().parents:
        raise ValueError(
            f"inspect never writes in MODEL_DIR. Give --plot a path outside {model_dir}."
        )
    if not path.parent.is_dir():
        raise ValueError(f"--plot needs a folder that exists, got {path.parent}. Create it first.")
    try:
        from ipu_estimator.cli.plot import save_plot
    except ImportError as error:
        raise ValueError(
            "--plot needs the `plot` extra. Run `pip install matplotlib`, or from a clone "
            "`pip install '.[plot]'`."
        ) from error
    return save_plot
