"""The `mobilize` program. A verb's module imports what does the work only when the verb runs."""

import logging
import os
import pkgutil
import sys
import traceback
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from mobilize.cli import streams
from mobilize.cli.console import err
from mobilize.cli.flags import Command, with_flags
from mobilize.errors import MobilizeError, PlatformError

# Each is a function in the module of its name.
VERBS = "plan export inspect chat serve eval devices doctor push bench compare report farm app library clean".split()  # noqa: SIM905


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mobilize {version('mobilize')}")
        raise typer.Exit


def options(
    verbose: Annotated[bool, typer.Option("--verbose", help="Show tracebacks and the runtime's logs.")] = False,
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Take a language model from a Hugging Face checkpoint to an Android phone, and prove that it works there."""


def program(only: str | None = None) -> typer.Typer:
    """Builds the command line. With `only`, just that verb gets all its flags, which spares the others' imports."""
    cli = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    cli.callback()(options)
    for verb in VERBS:
        cli.command(cls=Command)(with_flags(pkgutil.resolve_name(f"mobilize.cli.{verb}:{verb}"), only in (None, verb)))
    return cli


def _verb(arguments: list[str]) -> str:
    """Finds the verb being run. A shell that asks for completions passes the command line in the environment."""
    if "_MOBILIZE_COMPLETE" in os.environ:
        line = os.environ.get("_TYPER_COMPLETE_ARGS") or os.environ.get("COMP_WORDS", "")
        arguments = [word for word in line.split() if word in VERBS]
    return arguments[0] if arguments else ""


def main() -> None:
    streams.prepare()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # --verbose is accepted after the verb too, which is where people add it once a command has failed.
    arguments = [argument for argument in sys.argv[1:] if argument != "--verbose"]
    verbose = "--verbose" in sys.argv[1:]
    if verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("mobilize").setLevel(logging.DEBUG)
    try:
        try:
            program(only=_verb(arguments))(arguments, prog_name="mobilize")
        finally:
            sys.stdout.flush()  # so that a failure to write the result is reported like any other
    except Exception as error:
        if verbose:
            traceback.print_exc()
        if isinstance(error, OSError) and error.filename:
            err.print(f"error: {error.filename}: {error.strerror}.")
        elif isinstance(error, MobilizeError | OSError):
            err.print(f"error: {error}")
        else:
            err.print(f"error: unexpected {type(error).__name__}: {error}\nRun again with --verbose to see where.")
        sys.exit(error.exit_code if isinstance(error, MobilizeError) else PlatformError.exit_code)
