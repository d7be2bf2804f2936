from functools import cache

import pytest

import yolotiny
from tests.helpers import save_darknet
from tests.isolation import is_isolated
from tests.platforms.models import SOURCES
from yolotiny.exporting.targets.table import TARGETS


@pytest.fixture(scope="session", autouse=True)
def _no_route_out():
    """A browser and Wine both try to reach other hosts by themselves."""
    if not is_isolated():
        pytest.exit("Run these through make: test-runners, test-arm or test-windows.", 2)


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    @cache
    def freeze(name):
        folder = tmp_path_factory.mktemp(name)
        weights, options = SOURCES[name]
        weights = weights(folder) if callable(weights) else weights
        weights = save_darknet(folder, weights) if "\n" in str(weights) else weights
        yolotiny.freeze(weights, folder / "bundle", onnx_only=True, **options)
        return folder / "bundle"

    return freeze


@pytest.fixture(scope="session")
def export_of(bundle_of, tmp_path_factory):
    """A model's export with every runner that its target has. Tests must not change it."""

    @cache
    def export(name, target="onnx", **options):
        out = tmp_path_factory.mktemp(f"{name}-{target}") / "an export"
        yolotiny.export_model(bundle_of(name), target, out, **{"runner": TARGETS[target].runners, **options})
        return out

    return export
