"""One image's share of a long job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from yolotiny.errors import YolotinyError
from yolotiny.images.loading import ImageLike, LoadedImage

Found = TypeVar("Found")


T = TypeVar("T")


def _raise(error: YolotinyError) -> NoReturn:
    raise error


def _as_found(_: LoadedImage, found: Found) -> Found:
    return found


@dataclass(frozen=True)
class Task(Generic[Found, T]):
    """An image, and what to make of it. Both functions are called on a worker's thread."""

    image: ImageLike
    # From its pixels and what was found in them.
    done: Callable[[LoadedImage, Found], T]
    # From the reason why it cannot be read.
    failed: Callable[[YolotinyError], T] = _raise

    def run(self, load: Callable[[ImageLike], LoadedImage], detect: Callable[[LoadedImage], Found]) -> T:
        try:
            image = load(self.image)
        except YolotinyError as error:
            return self.failed(error)
        return self.done(image, detect(image))


def plain_tasks(images: Iterable[ImageLike]) -> Iterable[Task[Found, Found]]:
    """Return tasks that give just what is found. A list stays a list, which an engine may read ahead in."""
    tasks: Iterable[Task[Found, Found]] = (Task(image, _as_found) for image in images)
    return list(tasks) if isinstance(images, list | tuple) else tasks
