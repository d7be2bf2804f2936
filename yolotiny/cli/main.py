"""The two entry points."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from yolotiny.cli.commands import COMMANDS, COMMANDS_BY_JOB, FREEZE
from yolotiny.cli.flags import option
from yolotiny.cli.parsers import GroupParser
from yolotiny.cli.process import hurry_to_first_result
from yolotiny.cli.stopping import stopping_on_signals
from yolotiny.errors import YolotinyError, log
from yolotiny.version import __version__

_EXIT_STATUS = "Exit status: 0 done, 1 a check failed, 2 unusable input or usage."
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from yolotiny.files.text import printable

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"yolotiny {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, option("--version", None, "Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Freeze, verify, export and run YOLOv3-tiny and other small detectors.

    Most jobs take three steps. `freeze` writes a bundle: a folder of checked model files, which the others take.
    """


def _new_app() -> typer.Typer:
    return typer.Typer(
        cls=GroupParser,
        add_completion=False,
        rich_markup_mode="rich",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def build_app(only: str | None = None) -> typer.Typer:
    """Return the `yolotiny` command. It starts sooner with `only` one of its commands, if that is the name of one."""
    app = _new_app()
    app.callback(no_args_is_help=True, epilog=_EXIT_STATUS)(_options)
    for job, commands in COMMANDS_BY_JOB.items():
        for command in (one for one in commands if one.name == only or only not in COMMANDS):
            summary = str(command.run.__doc__).partition("\n")[0]
            # Without the backspace, the list of commands would join the two lines.
            listed = f"\b\n{summary}\n[dim]{command.example}[/dim]"
            app.command(
                command.name,
                cls=command.parser,
                rich_help_panel=job,
                short_help=listed,
                epilog=f"Example: {command.example}\n\n{_EXIT_STATUS}",
            )(command.run)
    return app


def run(app: typer.Typer, name: str, arguments: list[str] | None = None) -> None:
    """Run a command, and turn each error that a user can cause into one line and an exit status."""
    # A framework may give the root logger a handler of its own, which would repeat every line.
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")
    # On Windows a pipe gets the system's code page, which may lack the letters of a label or a path.
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with stopping_on_signals():
            app(arguments, prog_name=name)
    except YolotinyError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_PIPE_CLOSED)
    except OSError as error:
        log.error(
            "%s: %s. Check the path, its permissions and the free space.", error.filename or "A file", error.strerror
        )
        sys.exit(YolotinyError.exit_status)
    except MemoryError:
        log.error("There is not enough memory. Use a smaller input size or batch.")
        sys.exit(YolotinyError.exit_status)


def main() -> None:
    if sys.argv[1:2] == ["predict"]:
        hurry_to_first_result()
    run(build_app(*sys.argv[1:2]), "yolotiny")


def freeze_main() -> None:
    app = _new_app()
    app.command(cls=FREEZE.parser, epilog=f"Example: yolotiny-freeze {FREEZE.arguments}\n\n{_EXIT_STATUS}")(FREEZE.run)
    run(app, "yolotiny-freeze")
