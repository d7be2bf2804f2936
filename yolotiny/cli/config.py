"""`--config FILE`: a project's flags for `freeze` and `verify`, in TOML."""

import difflib
import glob
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from yolotiny.cli.commands import COMMANDS
from yolotiny.cli.flags import option
from yolotiny.errors import YolotinyError, gist

if TYPE_CHECKING:
    from yolotiny.tasks.deploy import Project

_COMMANDS = ("freeze", "verify")
# These name a file or a folder, which is looked for beside the config. Some may hold a word instead.
_PATHS = frozenset({"out", "bundle", "images", "data", "baseline", "candidate", "junit", "markdown"})
_PATHS_OR_WORDS = frozenset({"weights", "arch", "labels"})
_QUOTED_VALUE = re.compile(r'^[ \t]*(?:\w+\.)?([\w-]+)[ \t]*=[ \t]*"([^"\n]*)"', re.MULTILINE)
# What a backslash in a path may be meant as: itself, or a letter by its number.
_MEANT_ESCAPES = re.compile(r"\\\\|\\u[0-9a-fA-F]{4}")


def _refuse_windows_paths(path: str, text: str) -> None:
    """Refuse a path with backslashes in double quotes. Some are valid TOML, and would name another file."""
    for key, value in _QUOTED_VALUE.findall(text):
        if key in _PATHS | _PATHS_OR_WORDS and "\\" in _MEANT_ESCAPES.sub("", value):
            raise YolotinyError(
                f"{path}: {key} has backslashes in double quotes, which TOML reads as escapes. "
                f"Use forward slashes, or single quotes: {key} = '{value}'"
            )


def _read(path: str) -> Mapping[str, Any]:
    from yolotiny.files.text import read_text

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_text(path)
    _refuse_windows_paths(path, text)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise YolotinyError(f'{path} is not usable TOML: {gist(error)}. Write lines such as: size = "416"') from error


def _flags(command: str) -> dict[str, Any]:
    """Return a command's parameters, by their flags without the dashes."""
    app = typer.Typer(add_completion=False)
    app.command()(COMMANDS[command].run)
    parameters = (one for one in typer.main.get_command(app).params if one.name != "config")
    return {one.opts[0].lstrip("-"): one for one in parameters}


def _spelled(key: str, value: object, parameter: Any, path: str) -> object:
    """Turn a TOML value into what would be typed after the flag."""
    from yolotiny.files.labels import spell_labels

    if isinstance(value, bool) != bool(getattr(parameter, "is_flag", False)) or isinstance(value, dict):
        raise YolotinyError(f"{path}: {key} cannot be {value!r}. See --help for what --{key} takes.")
    if isinstance(value, bool):
        return value
    if parameter.multiple:
        return value if isinstance(value, list) else [value]
    if isinstance(value, list):
        if key == "labels":
            return spell_labels([str(name) for name in value]) + ","
        separator = {"masks": ";", "size": "x"}.get(key, ",")
        return separator.join(",".join(map(str, item)) if isinstance(item, list) else str(item) for item in value)
    beside = Path(path).parent / str(value).replace("\\", "/")
    is_path = key in _PATHS or (key in _PATHS_OR_WORDS and any(beside.parent.glob(f"{glob.escape(beside.name)}*")))
    return str(beside) if is_path and value != "demo" else str(value)


def _require_known(path: str, key: str, known: Mapping[str, Any], where: str) -> None:
    if key not in known:
        (nearest,) = difflib.get_close_matches(key, list(known), 1, cutoff=0)
        raise YolotinyError(f"{path} has the unknown key {key!r}{where}. The nearest flag is {nearest!r}.")


def _is_table(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _values(path: str) -> dict[str, dict[str, object]]:
    """Read each command's values, by their flags. A key outside any table goes to each command that has that flag."""
    content = _read(path)
    flags = {name: _flags(name) for name in _COMMANDS}
    values: dict[str, dict[str, object]] = {name: {} for name in _COMMANDS}
    for key, value in content.items():
        if key in _COMMANDS and not isinstance(value, dict):
            raise YolotinyError(f"{path}: {key} must be one table. Write its heading as [{key}], in single brackets.")
        if key not in _COMMANDS and _is_table(value):
            raise YolotinyError(f"{path} has the unknown table [{key}]. Only [freeze] and [verify] are read.")
        if key not in _COMMANDS:
            key = key.replace("_", "-")
            _require_known(path, key, flags["freeze"] | flags["verify"], "")
            for table in (name for name in _COMMANDS if key in flags[name]):
                values[table][key] = value
    for table in _COMMANDS:
        for key, value in content.get(table, {}).items():
            key = key.replace("_", "-")
            _require_known(path, key, flags[table], f" in [{table}]")
            values[table][key] = value
    if not any(values.values()):
        raise YolotinyError(f"{path} sets nothing. Write a [freeze] or a [verify] table, or leave out --config.")
    return values


def _defaults(path: str, command: str) -> dict[str, object]:
    """Return the values for one command, by its parameters' names."""
    values = _values(path)
    if command == "verify" and "bundle" not in values["verify"] and "out" in values["freeze"]:
        values["verify"]["bundle"] = values["freeze"]["out"]
    own = _flags(command)
    defaults = {own[key].name: _spelled(key, value, own[key], path) for key, value in values[command].items()}
    if command == "verify" and "weights" in values["freeze"]:
        defaults.setdefault("bundle", _flags("freeze")["out"].default)
    return defaults


def read_project(path: str) -> "Project":
    """Read what a workflow needs to know of a config file."""
    from yolotiny.tasks.deploy import Project

    verify = {key: str(value) for key, value in _defaults(path, "verify").items()}
    freeze = _defaults(path, "freeze")
    return Project(
        Path(path),
        freezes="weights" in freeze,
        writes_onnx=any(freeze.get(flag) for flag in ("onnx", "onnx_only", "end_to_end")),
        names_backends="require" in verify,
        has_candidate="candidate" in verify,
        junit=verify.get("junit"),
        markdown=verify.get("markdown"),
    )


def _option(command: str, text: str = "A TOML file with this project's flags. Those typed here win.") -> Any:
    def load(context: typer.Context, path: str | None) -> str | None:
        if path is not None:
            context.default_map = _defaults(path, command)
        return path

    return option("--config", "FILE", text, callback=load, is_eager=True)


FreezeConfig = Annotated[str | None, _option("freeze")]
VerifyConfig = Annotated[str | None, _option("verify")]
DeployConfig = Annotated[
    str | None, _option("verify", "For github-actions: the TOML file that the workflow runs. By default yolotiny.toml.")
]
