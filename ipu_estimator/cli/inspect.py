"""Shows the checkpoints, scalar summaries and evaluation results in a model directory."""

import argparse
import contextlib
import shlex
from collections.abc import Callable
from pathlib import Path

from ipu_estimator.checkpoints.listing import LISTING
from ipu_estimator.cli.reading import RunContents, as_json, read_run
from ipu_estimator.cli.report import is_report
from ipu_estimator.cli.tables import as_tables, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", type=Path, metavar="MODEL_DIR", help="it is only read")
    parser.add_argument("--json", action="store_true", help="print every point, as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="also draw the scalars and evaluations"
    )


def main(arguments: argparse.Namespace) -> None:
    save_plot = _plotter(arguments.plot, arguments.model_dir) if arguments.plot else None
    run = read_run(arguments.model_dir)
    print(as_json(run) if arguments.json else as_tables(run))
    if not arguments.json and _has_reports(arguments.model_dir):
        folder = _quoted(arguments.model_dir)
        print(f"\nFor its reports of memory and time, run: ipu-estimator report {folder}")
    if not (arguments.json or run.scalars or (arguments.model_dir / LISTING).exists()):
        listings = filter(Path.is_file, arguments.model_dir.glob(f"*/{LISTING}"))
        for folder in map(_quoted, sorted(path.parent for path in listings)):
            print(f"For a run inside it, try: ipu-estimator inspect {folder}")
    if save_plot:
        save_plot(run, arguments.plot)


def _quoted(folder: Path) -> str:
    return printable(shlex.quote(str(folder)))


def _has_reports(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        files = [*folder.glob("reports/*.json"), *folder.glob("*.json")]
        return any(map(is_report, filter(Path.is_file, files)))
    return False


def _plotter(path: Path, model_dir: Path) -> Callable[[RunContents, Path], None]:
    if path.suffix.lower() != ".png":
        raise ValueError(f"--plot must end in .png, got {path}.")
    if path.resolve().is_relative_to(model_dir.resolve()):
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
