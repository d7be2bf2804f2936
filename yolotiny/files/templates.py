"""Fill in the templates in export/."""

import json
from pathlib import Path

from yolotiny.files.disk import packaged, write_file

TEMPLATES = "yolotiny.export"


def filled(template: str, **values: object) -> str:
    """Return a template's text. Values go between << and >>, since GitHub's own expressions use the usual braces."""
    import jinja2

    environment = jinja2.Environment(
        variable_start_string="<<",
        variable_end_string=">>",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    # A JSON string is also a valid quoted YAML scalar.
    environment.filters["quoted"] = lambda text: json.dumps(text, ensure_ascii=False)
    text = packaged(f"{template}.j2", TEMPLATES).read_text(encoding="utf-8")
    return environment.from_string(text).render(**values)


def render(template: str, path: Path, **values: object) -> None:
    """Write a template to `path`."""
    write_file(path, filled(template, **values))
