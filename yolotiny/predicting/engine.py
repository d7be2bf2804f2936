"""The one engine: a spec and its sessions, from an image to its detections."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from yolotiny.concurrency.overlap import batches, ordered_map
from yolotiny.errors import YolotinyError
from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.gpu_decoding import gpu_decoder
from yolotiny.predicting.pipeline import Framing, fit_image
from yolotiny.predicting.work import Found, T, Task, plain_tasks
from yolotiny.runtimes.choices import Precision
from yolotiny.runtimes.session import GPU_BATCH, Session
from yolotiny.runtimes.table import Plan
from yolotiny.spec.layout import Likely
from yolotiny.spec.spec import Spec

# From how an image lay on the canvas and its likely rows, to that image's result.
Decode = Callable[[Framing, Likely], T]
# Some tasks' results, and the error that ended them, if one did.
_Results = tuple[list[T], YolotinyError | None]
_LONGEST_RUN = 8
# A run of large images is finished in parts.
_MOST_HELD_BYTES = 8 << 20


def _runs(items: Iterable[T], workers: int) -> Iterator[Sequence[T]]:
    """Cut a list into runs. The first are short, for an early result, and the last, so that threads finish together.

    Any other source may be slow to give its next item, so none of its items waits for another.
    """
    if not isinstance(items, list):
        yield from ([item] for item in items)
        return
    start = 0
    while left := len(items[start : start + 2 * workers * _LONGEST_RUN]):
        length = max(1, min(start // workers, left // (2 * workers)))
        yield items[start : start + length]
        start += length


def _until_failure(results: Iterable[T]) -> _Results[T]:
    """Collect results. Those before an error are still owed to the caller."""
    found = []
    try:
        for result in results:
            found.append(result)
    except YolotinyError as error:
        return found, error
    return found, None


class Engine:
    """Turns images into detections. Every method may be called from several threads at once."""

    def __init__(
        self, sessions: Sequence[Session], spec: Spec | None = None, plan: Plan | None = None, *, reduced: bool = False
    ) -> None:
        """The `spec` and the `plan` are the artifact's, unless given. With `reduced`, large JPEGs are decoded small."""
        artifact = sessions[0].artifact
        self.sessions = sessions
        self.spec = spec or artifact.spec
        self.plan = plan or Plan(artifact.runtime, Precision(artifact.number_format))
        self.threads = sessions[0].options.threads
        self._turns = itertools.cycle(sessions)
        self._trim_to = self.plan.precision.trim.unit(self.spec.size_step)
        self._needed = self.spec.preprocessing.scaled_size if reduced or self.plan.precision.reduced else None

    @property
    def workers(self) -> int:
        """How many threads to work with. A spare one fills the gaps while others wait for Python's lock."""
        return max(self.threads + (self.threads > 1), 2 * len(self.plan.device.gpus))

    def next_session(self) -> Session:
        """Return the session whose turn it is, which spreads the work over several GPUs."""
        return next(self._turns)

    def load(self, image: ImageLike) -> LoadedImage:
        return load_with_size(image, self._needed)

    def canvas_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size of the network's input for an image of this size."""
        return self.spec.preprocessing.canvas_size(width, height, self._trim_to)

    def fit(self, image: LoadedImage) -> tuple[np.ndarray, Framing]:
        return fit_image(image, self.spec.preprocessing, self._trim_to)

    def detect_together(
        self,
        images: Sequence[LoadedImage],
        spec: Spec,
        rules: ClassRules = ANY_CLASS,
        *,
        streaming: bool = False,
    ) -> list[Detections]:
        """Detect in several images at once."""
        decode = partial(Framing.detections, spec=spec, rules=rules)
        return self._together(images, rules.lowest_score(spec), decode, streaming)

    def _together(self, images: Sequence[LoadedImage], score: float, decode: Decode[T], streaming: bool) -> list[T]:
        """Send the images that have a canvas of the same size through the network as one batch."""
        canvases, framings = zip(*map(self.fit, images), strict=True)
        found: dict[int, T] = {}
        for shape in {canvas.shape for canvas in canvases}:
            places = [place for place, canvas in enumerate(canvases) if canvas.shape == shape]
            batch = np.stack([canvases[place] for place in places])
            of_each = self.next_session().likely(batch, self.spec, score, streaming=streaming)
            for place, likely in zip(places, of_each, strict=True):
                found[place] = decode(framings[place], likely)
        return [found[place] for place in range(len(images))]

    def likely(self, canvas: np.ndarray, lowest_score: float, *, streaming: bool = False) -> Likely:
        """Run the network on one canvas, and return the rows that may reach that score."""
        return self.next_session().likely(canvas[None], self.spec, lowest_score, streaming=streaming)[0]

    def detect(
        self, image: LoadedImage, spec: Spec, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        """Detect in one image. With `streaming`, other threads are doing the same, and this one keeps to a core."""
        canvas, framing = self.fit(image)
        likely = self.likely(canvas, rules.lowest_score(spec), streaming=streaming)
        return framing.detections(likely, spec, rules)

    def begin(self, image: LoadedImage, spec: Spec, rules: ClassRules = ANY_CLASS) -> Callable[[], Detections]:
        """Hand an image to the runtime's own queue, and return the function that waits for its detections."""
        return self._begin(image, rules.lowest_score(spec), partial(Framing.detections, spec=spec, rules=rules))

    def _begin(self, image: LoadedImage, score: float, decode: Decode[T]) -> Callable[[], T]:
        canvas, framing = self.fit(image)
        likely = self.next_session().start(canvas[None], self.spec, score)
        return lambda: decode(framing, likely()[0])

    def work_through(
        self, tasks: Iterable[Task[Detections, T]], spec: Spec, rules: ClassRules = ANY_CLASS
    ) -> Generator[T, None, None]:
        """Yield each task's result in order, with every core busy. An error is raised in its turn."""
        decode = partial(Framing.detections, spec=spec, rules=rules)
        return self._work_through(tasks, rules.lowest_score(spec), decode)

    def stream(self, images: Iterable[ImageLike], spec: Spec) -> Generator[Detections, None, None]:
        """Yield the detections of each image in order."""
        return self.work_through(plain_tasks(images), spec)

    def stream_under(
        self, images: Iterable[ImageLike], choices: Sequence[Spec]
    ) -> Generator[list[Detections], None, None]:
        """Run the network once on each image, and yield its detections under each of several specs."""

        def decode(framing: Framing, likely: Likely) -> list[Detections]:
            return [framing.detections(likely, spec) for spec in choices]

        return self._work_through(plain_tasks(images), min(spec.lowest_score for spec in choices), decode)

    def _work_through(
        self, tasks: Iterable[Task[Found, T]], score: float, decode: Decode[Found]
    ) -> Generator[T, None, None]:
        """Give each task what `decode` makes of the rows that may reach `score`."""
        groups = self._in_batches if self.plan.device.gpus else self._in_runs
        with closing(groups(tasks, score, decode)) as results:
            for found, failure in results:
                yield from found
                if failure:
                    raise failure

    def _in_runs(
        self, tasks: Iterable[Task[Found, T]], score: float, decode: Decode[Found]
    ) -> Generator[_Results[T], None, None]:
        """Give each thread a run of images, and decode boxes only when the whole run has been through the network.

        The network empties the processor's caches, so that step costs much less when it is repeated at once.
        """

        def start(task: Task[Found, T]) -> tuple[Callable[[], T], int]:
            """Return the function that finishes a task, and the bytes that it holds until then."""
            try:
                image = self.load(task.image)
            except YolotinyError as error:
                return partial(task.failed, error), 0
            found = self._begin(image, score, decode)
            return lambda: task.done(image, found()), image.pixels.nbytes

        def at_once(image: LoadedImage) -> Found:
            canvas, framing = self.fit(image)
            return decode(framing, self.likely(canvas, score, streaming=True))

        def results(run: Sequence[Task[Found, T]]) -> Iterator[T]:
            if len(run) == 1:
                # With nothing to do meanwhile, handing it to the runtime's threads would only add a wait.
                yield run[0].run(self.load, at_once)
                return
            started = []
            for task in run:
                started.append(start(task))
                if task is run[-1] or sum(held for _, held in started) > _MOST_HELD_BYTES:
                    yield from (finish() for finish, _ in started)
                    started = []

        return ordered_map(lambda run: _until_failure(results(run)), _runs(tasks, self.workers), self.workers)

    def _in_batches(
        self, tasks: Iterable[Task[Found, T]], score: float, decode: Decode[Found]
    ) -> Generator[_Results[T], None, None]:
        """Decode on all cores, or on the GPU, and give the GPU whole batches, which pays there."""
        decoder = gpu_decoder(self.plan.device.gpus[0])

        def load(task: Task[Found, T]) -> tuple[Task[Found, T], LoadedImage | YolotinyError]:
            try:
                return task, load_with_size(task.image, self._needed, decoder)
            except YolotinyError as error:
                return task, error

        def results(batch: list[tuple[Task[Found, T], LoadedImage | YolotinyError]]) -> Iterator[T]:
            images = [image for _, image in batch if isinstance(image, LoadedImage)]
            found = iter(self._together(images, score, decode, streaming=True) if images else ())
            for task, image in batch:
                yield task.done(image, next(found)) if isinstance(image, LoadedImage) else task.failed(image)

        with closing(ordered_map(load, tasks, self.workers)) as loaded:
            yield from ordered_map(lambda batch: _until_failure(results(batch)), batches(loaded, GPU_BATCH), 4, ahead=4)
