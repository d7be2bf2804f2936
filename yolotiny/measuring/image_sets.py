"""The images on which a smaller or faster model is made, and the others on which it is validated."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from yolotiny.arrays import evenly_spaced
from yolotiny.concurrency.progress import track
from yolotiny.datasets.dataset import Sample, group_numbers, is_footage
from yolotiny.datasets.formats import read_dataset
from yolotiny.errors import YolotinyError, at_least
from yolotiny.files.disk import PathLike
from yolotiny.files.scratch import Scratch
from yolotiny.images.finding import IMAGE_SUFFIXES, find_images, is_image_file, list_files
from yolotiny.images.loading import read_image_header
from yolotiny.measuring.accuracy import agreement_score, as_truth, for_scoring
from yolotiny.measuring.footage import in_stretches, is_sequence, sittings_in, write_frames
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.video.containers import is_video_file
from yolotiny.predicting.video.live import live_address
from yolotiny.predicting.video.video_file import VideoFile

FEWEST_IMAGES = 8
_MOST_CALIBRATED = 100
_MOST_VALIDATED = 2000
_MOST_MEASURED = 200


def held_out(samples: Sequence[Sample], count: int, seed: int) -> tuple[list[int], list[int]]:
    """Return the places of about `count` samples, drawn at random, and of the rest. No stretch of a video is split."""
    groups = group_numbers(samples)
    drawn = np.random.default_rng(seed).permutation(groups.max() + 1)
    order = np.argsort(np.argsort(drawn)[groups], kind="stable")
    # The cut falls between the two groups that are nearest to it.
    ends = np.bincount(groups)[drawn].cumsum()
    cut = ends[np.abs(ends - count).argmin()] if count else 0
    return order[:cut].tolist(), order[cut:].tolist()


def divide(samples: Sequence[Sample], seed: int = 0) -> tuple[list[int], list[int]]:
    """Return places to calibrate on, and other places to validate on."""
    calibration, rest = held_out(samples, min(len(samples) // 4, _MOST_CALIBRATED), seed)
    if calibration and is_footage(samples):
        # The first few are used most, and must not all be of one moment.
        np.random.default_rng(seed).shuffle(calibration)
    return calibration, sorted(rest[:_MOST_VALIDATED])


@dataclass(frozen=True)
class ImageSet:
    """What `--data` or `--images` gave. Without labels, the samples hold no boxes."""

    source: str
    samples: Sequence[Sample]
    labelled: bool
    # For all that is drawn at random from them.
    seed: int = 0
    # Keeps the frames that were taken from videos.
    scratch: Scratch | None = None
    # Of footage, into how many parts it falls that may look different.
    sittings: int = 1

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
            found = _unlabelled(images or "")
        else:
            found = cls(str(data), read_dataset(data, images, split).matched(labels).samples, labelled=True)
        if len(found.samples) < fewest:
            raise YolotinyError(
                f"{found.source} has {len(found.samples)} images. Give at least {fewest}; a few hundred are better."
            )
        return replace(found, seed=at_least("--seed", seed, 0))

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
        return as_truth(self.samples, found, agreement_score(engine.spec))

    def measured_by(self, standard: str) -> str:
        """Say what a figure on these images was measured against."""
        stretches = {sample.stretch for sample in self.samples} - {None}
        counted = f"{len(self.samples)} images" + (f" from {len(stretches)} stretches of time" if stretches else "")
        return f"{'labels' if self.labelled else f'agreement with {standard}'} on {counted}"


def _unlabelled(images: PathLike) -> ImageSet:
    """Return a folder's images and its videos' frames, or one video's."""
    if live_address(images) is not None:
        raise YolotinyError("--images cannot be a camera or a stream. Record a few minutes of it, and give that file.")
    source = str(images)
    files = [Path(images)] if os.path.isfile(images) else list_files(images)
    videos = [VideoFile(path) for path in files if path.suffix.lower() not in IMAGE_SUFFIXES and is_video_file(path)]
    if not videos:
        stills = [Sample.of(path, []) for path in find_images(images)]
        samples = in_stretches(stills) if is_sequence([one.path for one in stills]) else stills
        return ImageSet(source, samples, labelled=False, sittings=sittings_in([len(stills)]))
    scratch = Scratch()
    frames = [Sample.of(path, []) for path in write_frames(videos, scratch.path, source)]
    samples = [*in_stretches(frames), *(Sample.of(path, []) for path in files if is_image_file(path))]
    sittings = sittings_in([video.stated_frames for video in videos])
    return ImageSet(source, samples, labelled=False, scratch=scratch, sittings=sittings)
