"""Run a user's own graph in Paddle. Paddle may abort on it, so that happens in a child process."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolotiny.concurrency.children import ChildFailedError, in_child
from yolotiny.errors import UnavailableError, some
from yolotiny.extras import require_installed
from yolotiny.formats.programs import Graph
from yolotiny.formats.records import write_record
from yolotiny.importing.paddle.subgraphs import Subgraph, cut_graph
from yolotiny.importing.paddle.tracing import Variable
from yolotiny.runtimes.paddle_inference import let_crashes_end_the_process, open_predictor, run_named

_Feeds = Mapping[str, np.ndarray]
# Each wanted variable's value in each run.
Results = dict[Variable, list[np.ndarray]]


def _run_cut(graph: Graph, values: _Feeds, cut: Subgraph, runs: Sequence[_Feeds]) -> list[list[np.ndarray]]:
    let_crashes_end_the_process()
    # One parameter has to stay in the cut graph, so it should be one whose values we have.
    known = values.keys() & graph.parameters.keys()
    data, parameters = cut_graph(graph, cut, parameter=min(known or graph.parameters))
    if missing := [name for name in parameters if name not in values]:
        raise UnavailableError(f"The values of {some(missing)} are needed. Give the whole export, with its parameters.")
    with tempfile.TemporaryDirectory(prefix="yolotiny-") as scratch:
        path = Path(scratch, "cut.json" if graph.is_pir else "cut.pdmodel")
        path.write_bytes(data)
        path.with_suffix(".pdiparams").write_bytes(b"".join(write_record(values[name]) for name in sorted(parameters)))
        predictor = open_predictor(path)
    if unknown := [name for name in predictor.get_input_names() if name not in runs[0]]:
        raise UnavailableError(f"It takes the input {some(unknown)}, whose meaning is not known. Export it without.")
    return [run_named(predictor, feeds) for feeds in runs]


@dataclass(frozen=True)
class SourceGraph:
    """A graph with all that running it needs."""

    graph: Graph
    values: Mapping[str, np.ndarray] = field(repr=False)
    # The variable of its image, and the name under which each input's variable is fed.
    image: str
    inputs: Mapping[str, str]

    def _feeds(self, image: np.ndarray, scale: tuple[float, float]) -> dict[str, np.ndarray]:
        """Feed one image, which is said to come from a source whose width and height are `scale` times its own."""
        resized = np.array([image.shape[2:]])
        factors = np.array([scale[::-1]])
        # Beside a `scale_factor`, a pair of numbers is the input's size. Without one it is the source's.
        size = resized if "scale_factor" in self.inputs.values() else resized * factors
        feeds = {self.inputs[self.image]: image}
        for variable, name in self.inputs.items():
            if self.graph.shapes.get(variable, ())[1:] == (2,):
                feeds[name] = (1 / factors if name == "scale_factor" else size).astype(self.graph.dtypes[variable])
        return feeds

    def _run(self, cut: Subgraph, runs: Sequence[_Feeds]) -> Results:
        require_installed("paddle", "Running the source's own graph")
        # A graph with a fixed batch gets that many copies, and the first answer is kept.
        batch = max(self.graph.shapes[self.image][0], 1)
        batches = [{name: values.repeat(batch, 0) for name, values in feeds.items()} for feeds in runs]
        try:
            results = in_child(_run_cut, self.graph, self.values, cut, batches)
        except ChildFailedError as error:
            # Each version of Paddle has dropped some operators of the ones before.
            raise UnavailableError(
                f"This Paddle cannot run {self.graph.path} ({error}). Use the version that exported it."
            ) from error
        return {
            variable: [run[place][: len(run[place]) // batch] for run in results]
            for place, variable in enumerate(cut.wanted)
        }

    def run_on_images(
        self, images: np.ndarray, wanted: Sequence[Variable], scale: tuple[float, float], score: float
    ) -> Results:
        """Run the whole graph on each of [runs, C, H, W], with `score` as the threshold of its NMS."""
        thresholds = {"conf_thresh": 0.0, "score_threshold": score, "post_threshold": score}
        cut = Subgraph(list(dict.fromkeys(wanted)), {}, thresholds)
        return self._run(cut, [self._feeds(image[None], scale) for image in images])

    def run_on_probes(
        self, probes: Mapping[Variable, np.ndarray], wanted: Sequence[Variable], size: tuple[int, int]
    ) -> Results:
        """Run what follows some variables, on values for them that are each [runs, C, H, W]."""
        names = {variable: f"yolotiny.probe{place}" for place, variable in enumerate(probes)}
        # Post-processing may still ask the network for the shapes of its grids.
        blank = np.zeros((1, self.graph.shapes[self.image][1], size[1], size[0]), np.float32)
        runs = [
            self._feeds(blank, (1, 1)) | {name: value[None] for name, value in zip(names.values(), values, strict=True)}
            for values in zip(*probes.values(), strict=True)
        ]
        return self._run(Subgraph(list(dict.fromkeys(wanted)), names, {}), runs)
