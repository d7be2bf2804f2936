"""Where our command line differs from Typer's own."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

LOCAL_RAY = "local"


def _as_switch(option: Any) -> Any:
    """Keep Typer from showing a type beside `--help`."""
    if option is not None:
        option.metavar = ""
    return option


class GroupParser(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return _as_switch(super().get_help_option(ctx))


class CommandParser(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        return _as_switch(super().get_help_option(ctx))


class PredictParser(CommandParser):
    """Typer has no flag whose value is optional, so a bare `--ray` is given its default here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_address(word: str) -> bool:
            return word in ("auto", LOCAL_RAY) or (":" in word and word.rpartition(":")[2].isdecimal())

        pairs = zip(args, [*args[1:], ""], strict=False)
        return super().parse_args(
            ctx, [f"--ray={LOCAL_RAY}" if w == "--ray" and not is_address(n) else w for w, n in pairs]
        )
