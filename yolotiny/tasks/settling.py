"""The part of a freeze that lets the user's images settle the settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from yolotiny.bundle.manifest import Settled
from yolotiny.datasets.dataset import Dataset
from yolotiny.datasets.formats import read_dataset
from yolotiny.errors import YolotinyError, log
from yolotiny.files.disk import PathLike
from yolotiny.images.finding import find_images
from yolotiny.importing.normalization import Inference, infer_normalization
from yolotiny.measuring.settings.search import differences
from yolotiny.measuring.settings.settling import SEARCHED, Findings, settle_with_labels, settle_without_labels
from yolotiny.network.model import GraphModel, Model
from yolotiny.spec.spec import Origin, Spec

M = TypeVar("M", Model, GraphModel)
_GUESSES = {
    "normalize": ("how its pixels are scaled", "--normalize and --channels"),
    "size": ("the input size that it was trained at", "--size"),
}


@dataclass(frozen=True)
class UserImages:
    """What `--data` or `--images` gave, if either did."""

    source: str = ""
    paths: Sequence[Path] = ()
    dataset: Dataset | None = None

    @classmethod
    def read(cls, data: PathLike | None, images: PathLike | None, split: str | None) -> "UserImages":
        if data is not None:
            dataset = read_dataset(data, images, split)
            return cls(str(data), [sample.path for sample in dataset.samples], dataset)
        if split is not None:
            raise YolotinyError("--split names a part of --data. Give that too.")
        return cls(str(images), find_images(images)) if images else cls()

    def search(self, model: Model | GraphModel, names: Sequence[str]) -> tuple[Findings, Inference]:
        """Search some settings. Without labels, also return what the first batch norm says of the input."""
        if self.dataset:
            return settle_with_labels(model, self.dataset, names), Inference(None, None, [])
        inferred = infer_normalization(model, self.paths)
        return settle_without_labels(model, self.paths, names, inferred), inferred


NO_IMAGES = UserImages()


def _open_settings(spec: Spec, images: UserImages) -> list[str]:
    """Name the settings that the images may change. A flag always wins, and so does a graph that decodes."""
    not_given = [name for name in SEARCHED if spec.origins.get(name) is not Origin.GIVEN]
    if images.dataset:
        return [name for name in not_given if name != "formula" or name in spec.assumed]
    # Only labels are evidence enough against what a file states.
    return [name for name in not_given if spec.origins.get(name) is not Origin.READ]


def _with_origins(found: Findings, start: Spec) -> Spec:
    # What the first batch norm settled has no gain.
    changed = {*found.gains, *(name for name in differences(found.spec, start) if name in ("normalize", "channels"))}
    inferred = [*changed, *(name for name in found.confirmed if name in start.assumed)]
    return replace(
        found.spec,
        origins={**start.origins, **dict.fromkeys(inferred, Origin.INFERRED)},
        read_from={name: file for name, file in start.read_from.items() if name not in changed},
    )


def _require_no_guess(spec: Spec, path: str, images: UserImages, failure: str | None) -> None:
    """Refuse a model whose result would rest on a plain guess."""
    guessed = [name for name in spec.guesses if name in spec.assumed]
    if not guessed:
        return
    unknown, flags = (" or ".join(words) for words in zip(*(_GUESSES[name] for name in guessed), strict=True))
    flags = flags.replace(" or ", ", and ")
    if guessed == ["size"] and not spec.size_step:
        advice = "Give --size."
    elif images.paths:
        advice = f"{images.source} does not settle that: {failure or 'it has too few images.'} Or give {flags}."
    else:
        advice = f"Give a dozen images with --images, labelled ones with --data, or {flags}."
    raise YolotinyError(f"{path} does not show {unknown}, and a wrong guess would give wrong boxes. {advice}")


def settle(model: M, path: str, images: UserImages) -> tuple[M, Settled | None, Inference | None]:
    """Return the model at `path` with the settings that the images show, a record of that, and their inference."""
    start = model.spec
    if not images.paths:
        _require_no_guess(start, path, images, None)
        return model, None, None
    names = _open_settings(start, images)
    found, inferred = images.search(model, names)
    if found.failure and images.dataset:
        if not (given := [name for name in SEARCHED if start.origins.get(name) is Origin.GIVEN and name != "score"]):
            raise YolotinyError(f"{path} fits the data under no settings that were tried. {found.failure}")
        log.warning("With your --%s, the model finds next to nothing. %s", ", --".join(given), found.failure)
    for note in inferred.notes:
        log.info("%s", note.text)
    for text in found.notes:
        log.warning("%s", text)
    spec = _with_origins(found, start)
    _require_no_guess(spec, path, images, found.failure)
    scores = found.scores
    record = Settled(
        Path(images.source).resolve().name,
        found.images,
        {name: round(gain, 4) for name, gain in found.gains.items()},
        tuple(found.confirmed),
        round(scores.ap, 4) if scores else None,
        round(scores.ap50, 4) if scores else None,
    )
    return model.with_spec(spec), record, inferred
