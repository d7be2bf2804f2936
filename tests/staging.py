"""Lay the checkout out as an installed package, for a Python that cannot install it."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent


def stage_package(site):
    """Copy the package into `site`, with the two data folders that setup.cfg puts inside it."""
    for source, target in (("yolotiny", "yolotiny"), ("models", "yolotiny/models"), ("export", "yolotiny/export")):
        shutil.copytree(ROOT / source, site / target, ignore=shutil.ignore_patterns("__pycache__"))
    return site
