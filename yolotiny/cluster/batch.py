"""`predict --ray`: one Predictor for each actor on Ray Data."""

import json
import logging
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolotiny.cluster.shipping import gpus_for, pack, ray_session, unpack
from yolotiny.errors import YolotinyError, gist, log
from yolotiny.extras import require
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.job import Job
from yolotiny.predicting.opening import EngineChoices
from yolotiny.predicting.query import Query
from yolotiny.predicting.results.folder import Rows
from yolotiny.predicting.results.formats import ResultFormat
from yolotiny.predicting.sources import InputSource
from yolotiny.tasks.predict import row_task

_IMAGES_PER_TASK = 16


class PredictingActor:
    """A Ray actor that opens the model at its first batch."""

    def __init__(self, files: bytes, choices: EngineChoices, query: Query) -> None:
        self.files = files
        self.choices = choices
        self.query = query
        self.engine: Engine | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        try:
            self.engine = engine = self.engine or unpack(require("ray").get(pickle.loads(self.files)), self.choices)
        except YolotinyError as error:
            # Ray would restart a failing actor and bury the cause.
            return {"row": [json.dumps({"refusal": str(error)})]}
        entries = map(json.loads, batch["item"])
        tasks = [row_task(engine, InputSource(label, "", is_image=True), path) for label, path in entries]
        return {"row": [json.dumps(row) for row in self.query.work_through(engine, tasks)]}


def ray_rows(job: Job, choices: EngineChoices, address: str | None, actors: int | None) -> Rows:
    """Yield a row for each image, computed on Ray.

    The rows come back to this process, which alone writes them: Ray hands over each once, even after a retry.
    """
    if video := next((source for source in job.sources if not source.is_image), None):
        raise YolotinyError(
            f"{video.label} is a video or a camera, and --ray takes images only. Leave out --ray for it."
        )
    if job.formats & {ResultFormat.IMAGES, ResultFormat.CROPS, ResultFormat.COCO_DATASET}:
        raise YolotinyError("--ray writes no images. Use --format jsonl, csv, parquet, coco, voc or yolo.")
    if not job.sources:
        return
    (gpus, device) = gpus_for(choices.device)
    threads = choices.threads or 1
    # As JSON, since a file name need not be valid UTF-8.
    items = [json.dumps([source.label, os.fspath(Path(source.label).absolute())]) for source in job.sources]
    tasks = -(-len(items) // _IMAGES_PER_TASK)
    with ray_session(address) as ray:
        data = require("ray.data")
        resources = ray.cluster_resources()
        room = int(min(resources.get("CPU", 0) // threads, resources.get("GPU", 0) if gpus else float("inf")))
        if room < (actors or 1):
            raise YolotinyError(
                f"Ray has {resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs: room for {room} "
                f"actors on {device} with {threads} threads. Add nodes, or change --actors, --threads or --device."
            )
        context = data.DataContext.get_current()
        size = min(actors or room, tasks)
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        log.info("Using %d Ray actors on %s.", size, device)
        # Pickled, the reference pins the bundle in Ray's store, where a restarted actor finds it again.
        files = ray.cloudpickle.dumps(ray.put(pack(job.model)))
        results = data.from_items(items, override_num_blocks=tasks).map_batches(
            PredictingActor,
            fn_constructor_args=(
                files,
                replace(choices, device=device, threads=threads),
                job.query,
            ),
            compute=data.ActorPoolStrategy(min_size=1, max_size=size, initial_size=size),
            batch_size=None,
            num_cpus=threads,
            num_gpus=gpus,
        )
        try:
            for entry in results.iter_rows():
                if "refusal" in (row := json.loads(entry["row"])):
                    raise YolotinyError(f"A Ray actor cannot run {job.model.path}: {row['refusal']}")
                yield row
        except ray.exceptions.RayError as error:
            raise YolotinyError(
                f"The Ray job failed: {gist(error)}. Check that every node has yolotiny[ray], then add --resume."
            ) from error
