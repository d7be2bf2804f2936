"""What a loaded model provides, whether it came from a bundle or from an export folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from yolotiny.bundle.variants import Precision
from yolotiny.errors import YolotinyError
from yolotiny.images.loading import ImageLike, LoadedImage
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.spec.spec import Spec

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


@dataclass(frozen=True)
class RunsOn:
    """The runtime, the device and the precision that were chosen."""

    backend: str
    device: str
    precision: Precision


class BoxEngine(ABC):
    """Turns images into detections. Every method may be called from several threads at once."""

    spec: Spec

    @property
    @abstractmethod
    def runs_on(self) -> RunsOn: ...

    @abstractmethod
    def load(self, image: ImageLike) -> LoadedImage: ...

    @abstractmethod
    def detect(
        self, image: LoadedImage, spec: Spec, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        """Detect in one image. With `streaming`, other threads are doing the same, and this one keeps to a core."""

    @abstractmethod
    def work_through(
        self, tasks: Iterable[Task[Detections, T]], spec: Spec, rules: ClassRules = ANY_CLASS
    ) -> Generator[T, None, None]:
        """Yield each task's result in order, with every core busy. An error is raised in its turn."""

    def stream(
        self, images: Iterable[ImageLike], spec: Spec, rules: ClassRules = ANY_CLASS
    ) -> Generator[Detections, None, None]:
        """Yield the detections of each image in order, with every core busy. A bad image raises in its turn."""
        return self.work_through(plain_tasks(images), spec, rules)

    @abstractmethod
    def stream_under(
        self, images: Iterable[ImageLike], choices: Sequence[Spec]
    ) -> Generator[list[Detections], None, None]:
        """Run the network once on each image, and yield its detections under each of several settings."""
