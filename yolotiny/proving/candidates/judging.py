"""Placeholder."""

from collections.abc import Sequence
from pathlib import Path

from yolotiny.bundle.bundle import Bundle
from yolotiny.datasets.dataset import Sample
from yolotiny.proving.check import Check


def judge_candidate(bundle: Bundle, path: Path, samples: Sequence[Sample], max_drop: float) -> list[Check]:
    return []
