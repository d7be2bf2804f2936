"""A loaded model and the steps from an image to its detections, which the Predictor and the commands share."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.concurrency.overlap import batches, ordered_map
from yolotiny.errors import YolotinyError, at_least
from yolotiny.exporting.model_formats import formats_of
from yolotiny.images.loading import ImageLike, LoadedImage, load_with_size
from yolotiny.predicting.box_engine import BoxEngine, Found, RunsOn, T, Task, plain_tasks
from yolotiny.predicting.class_rules import ANY_CLASS, ClassRules
from yolotiny.predicting.detections import Detections
from yolotiny.predicting.gpu_decoding import gpu_decoder
from yolotiny.predicting.pipeline import Framing, fit_image
from yolotiny.predicting.plans import model_files
from yolotiny.predicting.selection import select
from yolotiny.runtimes.machine import usable_cores
from yolotiny.runtimes.session import GPU_BATCH, Backend
from yolotiny.spec.heads.cells import Cells
from yolotiny.spec.spec import Spec

# From how an image lay on the canvas and each head's likely rows, to that image's result.
Decode = Callable[[Framing, Sequence[Cells]], T]
# Some tasks' results, and the error that ended them, if one did.
_Results = tuple[list[T], YolotinyError | None]
_LONGEST_RUN = 8
# A run of large images is finished in parts.
_MOST_HELD_BYTES = 8 << 20


@dataclass(frozen=True)
class EngineChoices:
    """How the user asks for a model to be run, still unparsed."""

    backend: str = "auto"
    device: str | int = "auto"
    precision: str = "auto"
    threads: int | None = None
    reduced_decode: bool = False


def _runs(items: Iterable[T], workers: int) -> Iterator[Sequence[T]]:
    """Cut a list into runs, which get shorter near its end so that all threads finish together.

    Any other source may be slow to give its next item, so none of its items waits for another.
    """
    if not isinstance(items, list):
        yield from ([item] for item in items)
        return
    start = 0
    while left := len(items[start : start + 2 * workers * _LONGEST_RUN]):
        length = max(1, left // (2 * workers))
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


class Engine(BoxEngine):
    """A bundle, opened on its backends."""

    def __init__(self, bundle: Bundle, choices: EngineChoices, *, expects_many: bool = False) -> None:
        self.bundle = bundle.require_sealed()
        self.choices = choices
        self.spec = bundle.spec
        self.threads = usable_cores() if choices.threads is None else at_least("threads", choices.threads, 1)
        opened = select(bundle, choices.backend, choices.device, choices.precision, self.threads)
        self.plan = opened.plan
        self.backends = opened.backends
        for backend in self.backends:
            backend.expects_many = expects_many
        # The backend has checked its own files. Damage to another shows that this copy cannot be trusted either.
        others = {name for one in formats_of(bundle) if not one.end_to_end for name in one.files}
        for name in filter(bundle.has, others - set(model_files(bundle, self.plan))):
            bundle.checked(name)
        self._turns = itertools.cycle(self.backends)
        self._trim_to = self.spec.network.size_step if self.plan.precision.trim else 0
        is_reduced = choices.reduced_decode or self.plan.precision.reduced
        self._needed = self.spec.preprocessing.scaled_size if is_reduced else None

    @property
    def runs_on(self) -> RunsOn:
        return RunsOn(self.plan.backend.value, str(self.plan.device), self.plan.precision)

    @property
    def workers(self) -> int:
        """How many threads to work with. A spare one fills the gaps while others wait for Python's lock."""
        return max(self.threads + (self.threads > 1), 2 * len(self.plan.device.gpus))

    def next_backend(self) -> Backend:
        """Return the backend whose turn it is, which spreads the work over several GPUs."""
        return next(self._turns)

    def load(self, image: ImageLike) -> LoadedImage:
        return load_with_size(image, self._needed)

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
            all_cells = self.next_backend().likely_cells(batch, score, streaming=streaming)
            for place, cells in zip(places, all_cells, strict=True):
                found[place] = decode(framings[place], cells)
        return [found[place] for place in range(len(images))]

    def cells(self, canvas: np.ndarray, lowest_score: float, *, streaming: bool = False) -> list[Cells]:
        """Run the network on one canvas, and return each head's rows that may reach that score."""
        return self.next_backend().likely_cells(canvas[None], lowest_score, streaming=streaming)[0]

    def detect(
        self, image: LoadedImage, spec: Spec, rules: ClassRules = ANY_CLASS, *, streaming: bool = False
    ) -> Detections:
        canvas, framing = self.fit(image)
        cells = self.cells(canvas, rules.lowest_score(spec), streaming=streaming)
        return framing.detections(cells, spec, rules)

    def work_through(
        self, tasks: Iterable[Task[Detections, T]], spec: Spec, rules: ClassRules = ANY_CLASS
    ) -> Generator[T, None, None]:
        decode = partial(Framing.detections, spec=spec, rules=rules)
        return self._work_through(tasks, rules.lowest_score(spec), decode)

    def stream_under(
        self, images: Iterable[ImageLike], choices: Sequence[Spec]
    ) -> Generator[list[Detections], None, None]:
        def decode(framing: Framing, cells: Sequence[Cells]) -> list[Detections]:
            return [framing.detections(cells, spec) for spec in choices]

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
            canvas, framing = self.fit(image)
            cells = self.next_backend().start(canvas[None], score)
            return lambda: task.done(image, decode(framing, cells()[0])), image.pixels.nbytes

        def at_once(image: LoadedImage) -> Found:
            canvas, framing = self.fit(image)
            return decode(framing, self.cells(canvas, score, streaming=True))

        def results(run: Sequence[Task[Found, T]]) -> Iterator[T]:
            if len(run) == 1:
                # With nothing to do meanwhile, handing it to the backend's threads would only add a wait.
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
