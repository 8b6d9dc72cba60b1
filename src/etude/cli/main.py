"""Parses the command line. Each command is imported only when it runs."""

import argparse
import importlib
from importlib.metadata import version

from etude.pipeline.script import user_facing


def main(arguments: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    with user_facing():
        importlib.import_module(f"etude.cli.{command}").run(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="etude", description="Tools around an Etude project. `dvc repro` runs the training."
    )
    parser.add_argument("--version", action="version", version=version("etude"))
    commands = parser.add_subparsers(dest="command", required=True)
    tasks = commands.add_parser("tasks", help="print tasks as the pipeline reads them")
    tasks.add_argument("file", help="a task file or a Hugging Face dataset")
    ui = commands.add_parser("ui", help="serve the MLflow UI for this project, on loopback")
    ui.add_argument("--port", type=int, default=5000)
    return parser
