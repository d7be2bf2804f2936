"""`run.py` with the same models and faults as the other runners. tests/exporting/test_self_test.py has the rest."""

import sys

import pytest

from tests.exporting.faults import WORST, assert_names_each_stage, assert_passes
from tests.platforms.models import GRAPH_MODELS, MAIN_MODELS, run


def check(folder):
    return run(sys.executable, "-B", folder / "run.py", "--check")


@pytest.mark.parametrize("target", ["onnx", "ncnn"])
@pytest.mark.parametrize("model", MAIN_MODELS)
def test_each_model_passes_and_its_worst_faults_are_named(export_of, tmp_path, model, target):
    assert_passes(check(export_of(model, target)))
    assert_names_each_stage(check, export_of(model, target), tmp_path, WORST)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
@pytest.mark.parametrize("model", GRAPH_MODELS)
def test_a_model_without_a_network_passes(export_of, model, target):
    assert_passes(check(export_of(model, target)))
