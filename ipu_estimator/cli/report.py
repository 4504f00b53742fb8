"""Shows the profiling reports under a folder as one self-contained HTML page."""

import argparse
import json

from ipu_ops import errors
from ipu_ops.files import AnyPath, as_path, files_under, relative_name, replace_file
from ipu_ops.profiling.page import as_html
from ipu_ops.profiling.report import read_report

_KEYS = ("format_version", "target", "memory")
_TITLE = b"<title>IPU report</title>"
_MODES = ("train", "eval", "infer")
_HOW = (
    "To make a report, give an estimator's train, evaluate or predict "
    "hooks=[ipu_estimator.hooks.ProfilerHook()], which writes it to <model_dir>/reports, whatever "
    "its output_dir. Other code runs inside ipu_ops.profiling.measure(directory). A run that "
    "enforce_memory refuses writes none, so turn that off."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="DIR", help="a model directory, any other folder, or a report"
    )
    parser.add_argument(
        "--output", metavar="FILE", help="the page to write (default: DIR/report.html)"
    )


def main(arguments: argparse.Namespace) -> None:
    source = as_path(arguments.source, "DIR")
    folder = source.parent if source.is_file() else source
    output = as_path(arguments.output, "--output") if arguments.output else folder / "report.html"
    if output.is_dir() or output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output must name a file that ends in .html, got {output}.")
    if not arguments.output and output.exists() and _TITLE not in output.read_bytes():
        raise ValueError(f"{output} is not a page of reports. Name another file with --output.")
    try:
        files = {relative_name(path, folder): path for path in _report_files(source)}
        page = as_html({name: read_report(path) for name, path in files.items()})
    except (errors.OpError, ValueError) as error:
        raise ValueError(f"{error} {_HOW}") from error
    # JSON and file names can both hold lone surrogates, which UTF-8 cannot.
    replace_file(output, page.encode(errors="replace"))
    print(f"Wrote {output}, which shows {', '.join(files)}.")


def _report_files(source: AnyPath) -> list[AnyPath]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise ValueError(f"There is no folder or file {source}.")
    names = sorted(files_under(source), key=lambda name: name.split("/"))
    found = list(filter(is_report, (source / name for name in names if name.endswith(".json"))))
    if not found:
        raise ValueError(f"There are no reports under {source}.")
    return sorted(found, key=lambda path: path.name != "train.json")


def is_report(path: AnyPath) -> bool:
    """Returns whether a JSON file looks like a profiling report, even a damaged one."""
    if path.parent.name == "reports" and path.name.removesuffix(".json") in _MODES:
        return True
    text = path.read_text(encoding="utf-8", errors="replace")
    if '"format_version"' not in text or '"target"' not in text:
        return False
    try:
        content = json.loads(text)
    except ValueError:
        return True
    return isinstance(content, dict) and all(key in content for key in _KEYS)
