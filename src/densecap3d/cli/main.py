"""The entry point behind `densecap3d`, `lightning` and `python -m densecap3d`."""

import argparse
import gc
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from densecap3d import __version__
from densecap3d.structures.errors import InputError, printable
from densecap3d.structures.signals import Stopped, stopping_at_once

# Command: its module in this package, which has `run(command, args)`, and its line in the help.
COMMANDS = {
    "fit": ("trainer", "train a model through detection, joint MLE and SCST"),
    "validate": ("trainer", "score a checkpoint on the validation scans"),
    "test": ("trainer", "the same, logged as test/ (ScanNet's test scans have no labels)"),
    "predict": ("trainer", "write the online benchmark's submission"),
    "prepare": ("trainer", "check the data and build its cache"),
    "describe": ("describe", "box and caption the objects of your own scans"),
    "score": ("score", "score any model's predictions"),
    "compare": ("compare", "put runs or result files in one table"),
    "review": ("review", "write a page of a validation's objects, worst first"),
    "synth": ("synth", "generate furnished rooms with captions"),
    "multiview": ("multiview", "make the 2D input from posed RGB-D frames"),
    "weights": ("weights", "list the published weights that commands take by name"),
    "import-weights": ("import_weights", "turn a published checkpoint into ours"),
    "doctor": ("doctor", "try each device, back end and runtime"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends it with one message and exit status 2."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="densecap3d", description="3D dense captioning of indoor scans.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command

    def one_line(message: Warning | str, *_: object, **__: object) -> str:
        return f"densecap3d {command}: warning: {printable(message)}\n"

    usual_format, warnings.formatwarning = warnings.formatwarning, one_line
    try:
        with stopping_at_once():
            _import_command(command).run(command, list(argv[1:]))
    except Stopped as stop:
        parser.exit(128 + stop.signal, f"densecap3d {command}: stopped by {stop.signal.name}\n")
    except KeyboardInterrupt:
        parser.exit(128 + signal.SIGINT, f"densecap3d {command}: stopped by SIGINT\n")
    except (InputError, OSError) as error:
        parser.exit(2, f"densecap3d {command}: error: {printable(error)}\n")
    finally:
        warnings.formatwarning = usual_format


def _import_command(command: str) -> ModuleType:
    """The garbage collector would walk the libraries' objects again and again while they are imported."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"densecap3d.cli.{COMMANDS[command][0]}")
    finally:
        if was_collecting:
            gc.enable()
