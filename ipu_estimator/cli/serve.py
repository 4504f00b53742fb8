"""Answers TensorFlow Serving's REST calls from the newest export in a folder."""

import argparse
import contextlib
import dataclasses
import logging
import signal
import time

from ipu_estimator.serving import Limits, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("path", metavar="EXPORTS", nargs="?", help="a folder of exports, or one")
    source.add_argument("--model_base_path", metavar="EXPORTS", help="the same")
    parser.add_argument("--model_name", metavar="NAME", help="default: the folder's name")
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--rest_api_port",
        metavar="PORT",
        type=int,
        default=8501,
        help="0 for any free one (default: %(default)s)",
    )
    parser.add_argument(
        "--file_system_poll_wait_seconds",
        metavar="SECONDS",
        type=float,
        default=1,
        help="how often to look for a new version, or 0 for never (default: %(default)s)",
    )
    for limit in dataclasses.fields(Limits):
        meaning = f"{limit.metadata['help']} (default: %(default)s)"
        parser.add_argument(
            f"--{limit.name}", metavar="N", type=int, default=limit.default, help=meaning
        )


def main(arguments: argparse.Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ipu_estimator").setLevel(logging.INFO)
    server = serve(
        arguments.model_base_path if arguments.path is None else arguments.path,
        name=arguments.model_name,
        host=arguments.host,
        port=arguments.rest_api_port,
        poll_seconds=arguments.file_system_poll_wait_seconds,
        **{limit.name: getattr(arguments, limit.name) for limit in dataclasses.fields(Limits)},
    )
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # It acts as Ctrl-C does.
    try:
        with contextlib.suppress(KeyboardInterrupt), server as url:
            print(f"Serving {url}", flush=True)
            while True:
                time.sleep(0.1)  # A longer wait would miss a signal that another thread received.
    finally:
        signal.signal(signal.SIGTERM, earlier)
