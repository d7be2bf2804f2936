"""The images on which a smaller or faster model is made, and the others on which it is validated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.concurrency.progress import track
from yolotiny.datasets.dataset import Sample
from yolotiny.datasets.reading import read_dataset
from yolotiny.errors import YolotinyError, at_least
from yolotiny.files.disk import PathLike
from yolotiny.images.finding import find_images
from yolotiny.images.loading import read_image_header
from yolotiny.measuring.accuracy import agreement_score, as_truth, for_scoring
from yolotiny.predicting.engine import Engine

FEWEST_IMAGES = 8
_MOST_CALIBRATED = 100
_MOST_VALIDATED = 2000
_MOST_MEASURED = 200


def divide(count: int, seed: int = 0) -> tuple[list[int], list[int]]:
    """Return indices to calibrate on, and other indices to validate on."""
    order = np.random.default_rng(seed).permutation(count).tolist()
    cut = min(count // 4, _MOST_CALIBRATED)
    return order[:cut], sorted(order[cut : cut + _MOST_VALIDATED])


@dataclass(frozen=True)
class ImageSet:
    """What `--data` or `--images` gave. Without labels, the samples hold no boxes."""

    source: str
    samples: Sequence[Sample]
    labelled: bool
    # For all that is drawn at random from them.
    seed: int = 0

    @classmethod
    def read(
        cls,
        labels: Sequence[str],
        data: PathLike | None,
        images: PathLike | None,
        split: str | None,
        purpose: str,
        fewest: int = FEWEST_IMAGES,
        seed: int = 0,
    ) -> "ImageSet":
        if data is None and images is None:
            raise YolotinyError(
                f"{purpose} needs images to validate on. Give --data, or unlabelled ones with --images."
            )
        if data is None:
            samples: Sequence[Sample] = [Sample.of(path, []) for path in find_images(images or "")]
        else:
            samples = read_dataset(data, images, split).matched(labels).samples
        if len(samples) < fewest:
            raise YolotinyError(
                f"{data or images} has {len(samples)} images. Give at least {fewest}; a few hundred are better."
            )
        return cls(str(data or images), samples, data is not None, at_least("--seed", seed, 0))

    @property
    def paths(self) -> list[Path]:
        return [sample.path for sample in self.samples]

    def absolute(self) -> "ImageSet":
        """Return the same images under paths that a child process finds too."""
        return replace(self, samples=[replace(sample, path=sample.path.absolute()) for sample in self.samples])

    def at_most(self, count: int = _MOST_VALIDATED) -> "ImageSet":
        return replace(self, samples=evenly_spaced(self.samples, count))

    def part(self, places: Sequence[int]) -> "ImageSet":
        return replace(self, samples=[self.samples[place] for place in places])

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """The upright width and height of enough of the images to tell their shapes."""
        return [read_image_header(path).upright_size for path in evenly_spaced(self.paths, _MOST_MEASURED)]

    def truth(self, engine: Engine) -> Sequence[Sample]:
        """Return the labelled samples, or else what `engine` detects, standing in for labels."""
        if self.labelled:
            return self.samples
        found = track(engine.stream(self.paths, for_scoring(engine.spec)), "Running the original", len(self.paths))
        return as_truth(self.paths, found, agreement_score(engine.spec))

    def measured_by(self, standard: str) -> str:
        """Say what a figure on these images was measured against."""
        return f"{'labels' if self.labelled else f'agreement with {standard}'} on {len(self.samples)} images"
