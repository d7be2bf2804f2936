"""What a loaded model provides, whether it came from a bundle or from an export folder."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

from yolotiny.bundle.variants import Precision
from yolotiny.model.settings import Settings
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.support.images import ImageLike, LoadedImage


@dataclass(frozen=True)
class RunsOn:
    """The runtime, the device and the precision that were chosen."""

    backend: str
    device: str
    precision: Precision


class BoxEngine(ABC):
    """Turns images into detections. Every method may be called from several threads at once."""

    settings: Settings

    @property
    @abstractmethod
    def runs_on(self) -> RunsOn: ...

    @property
    @abstractmethod
    def workers(self) -> int:
        """How many threads to work with."""

    @abstractmethod
    def load(self, image: ImageLike) -> LoadedImage: ...

    @abstractmethod
    def detect(
        self, image: LoadedImage, settings: Settings, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        """Detect in one image. With `streaming`, other threads are doing the same, and this one keeps to a core."""

    @abstractmethod
    def stream(
        self, images: Iterable[ImageLike], settings: Settings, rules: ClassRules = ANY_CLASS
    ) -> Generator[Detections, None, None]:
        """Yield the detections of each image in order, with every core busy. A bad image raises in its turn."""

    @abstractmethod
    def stream_under(
        self, images: Iterable[ImageLike], choices: Sequence[Settings]
    ) -> Generator[list[Detections], None, None]:
        """Run the network once on each image, and yield its detections under each of several settings."""
