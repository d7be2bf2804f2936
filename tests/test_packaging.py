"""What a wheel holds. The other tests run on an editable install, which sees every file."""

import configparser

from tests.helpers import ROOT


def options():
    config = configparser.ConfigParser(interpolation=None)
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    return config


def test_every_package_is_listed():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "yolotiny").rglob("__init__.py")}
    assert set(options()["options"]["packages"].split()) == found | {"yolotiny.export", "yolotiny.models"}


def test_every_template_and_runner_is_package_data():
    folder = ROOT / "export"
    patterns = options()["options.package_data"]["yolotiny.export"].split(", ")
    shipped = {path for pattern in patterns for path in folder.glob(pattern)}
    sources = {path for path in folder.rglob("*.*") if not {"__pycache__", "node_modules"} & set(path.parts)}
    assert sources - shipped == {folder / "__init__.py"}
