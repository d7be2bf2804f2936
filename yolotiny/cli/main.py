"""The two entry points."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from yolotiny import __version__
from yolotiny.cli import (
    bench,
    compare,
    convert,
    deploy,
    diagnose,
    evaluate,
    export,
    features,
    freeze,
    inspect,
    optimize,
    predict,
    serve,
    slim,
    train,
    verify,
)
from yolotiny.errors import YolotinyError, log

_FREEZE = "Freeze"
_CHECK = "Check"
_RUN = "Run"
_TRAIN = "Train"
_DEPLOY = "Deploy"
_EXIT_STATUS = "Exit status: 0 done, 1 a check failed, 2 unusable input or usage."
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from yolotiny.support.text import printable

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"yolotiny {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Freeze, prove, export and run PaddlePaddle YOLOv3-tiny models."""


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def build_app() -> typer.Typer:
    """Return the `yolotiny` command."""
    app = _new_app()
    app.callback(no_args_is_help=True, epilog=_EXIT_STATUS)(_options)
    app.command("freeze", rich_help_panel=_FREEZE)(freeze.command)
    app.command("inspect", rich_help_panel=_FREEZE)(inspect.command)
    app.command("convert", rich_help_panel=_FREEZE)(convert.command)
    app.command("verify", rich_help_panel=_CHECK)(verify.command)
    app.command("eval", rich_help_panel=_CHECK)(evaluate.command)
    app.command("compare", rich_help_panel=_CHECK)(compare.command)
    app.command("diagnose", rich_help_panel=_CHECK)(diagnose.command)
    app.command("predict", rich_help_panel=_RUN, cls=predict.Command)(predict.command)
    app.command("optimize", rich_help_panel=_RUN)(optimize.command)
    app.command("slim", rich_help_panel=_RUN)(slim.command)
    app.command("bench", rich_help_panel=_RUN)(bench.command)
    app.command("features", rich_help_panel=_RUN)(features.command)
    app.command("train", rich_help_panel=_TRAIN)(train.command)
    app.command("pretrain", rich_help_panel=_TRAIN)(train.pretrain_command)
    app.command("export", rich_help_panel=_DEPLOY)(export.command)
    app.command("deploy", rich_help_panel=_DEPLOY)(deploy.command)
    app.command("serve", rich_help_panel=_DEPLOY)(serve.command)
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
    run(build_app(), "yolotiny")


def freeze_main() -> None:
    app = _new_app()
    app.command(epilog=_EXIT_STATUS)(freeze.command)
    run(app, "yolotiny-freeze")
