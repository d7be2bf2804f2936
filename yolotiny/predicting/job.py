"""One run of `predict`: which sources are due, and where their rows go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from yolotiny.concurrency.progress import track
from yolotiny.errors import YolotinyError, log
from yolotiny.extras import require
from yolotiny.predicting.opening import Runnable
from yolotiny.predicting.query import Query
from yolotiny.predicting.results.folder import Earlier, ResultFolder, Rows, taking
from yolotiny.predicting.results.formats import ResultFormat
from yolotiny.predicting.results.result_files import ResultFiles
from yolotiny.predicting.sources import InputSource, find_sources, parse_shard, shard_of, source_key
from yolotiny.predicting.tally import Tally

# Thresholds for each class are float32.
_ROUNDING = 1e-6


@dataclass
class Job:
    """What to detect in, and where the results go."""

    model: Runnable
    query: Query
    sources: list[InputSource]
    tally: Tally
    folder: ResultFolder | None = None
    earlier: Earlier = field(default_factory=Earlier)
    failures: int = 0

    @classmethod
    @contextmanager
    def planned(
        cls,
        model: Runnable,
        query: Query,
        given: Sequence[str],
        out: str | None,
        formats: Sequence[str],
        shard: str | None,
        *,
        resume: bool,
        overwrite: bool,
    ) -> Iterator["Job"]:
        """Find the sources, lock the folder, and leave out the sources of other shards and those that are done."""
        if out is None and (formats or resume):
            raise YolotinyError("--format and --resume need a folder for the results. Add --out DIR.")
        chosen = frozenset(ResultFormat.parse_all("--format", formats))
        if ResultFormat.PARQUET in chosen:
            require("pyarrow", "Parquet")
        if query.rules.lowest_score(query.spec) < (built_in := model.spec.built_in_score) - _ROUNDING:
            log.warning("%s drops boxes at or below %g in its graph, so none that low is shown.", model.name, built_in)
        tally = Tally()
        found = find_sources(given, out, tally)
        job = cls(model, query, found, tally)
        stem = "detections"
        if shard is not None:
            index, count = parse_shard(shard)
            job._keep(lambda source: shard_of(source, count) == index, "of other shards")
            stem = f"detections-{index}-of-{count}"
        if not out:
            yield job
            return
        with taking(Path(out), stem):
            # It knows the other shards' sources too, so that all shards give an image the same id.
            job.folder = ResultFolder(Path(out), stem, chosen, found, model, query, resume=resume, overwrite=overwrite)
            if not resume:
                job.folder.require_unchanged()
            else:
                job.earlier = job.folder.earlier()
                job.failures = len(job.earlier.failed)
                job._keep(job._is_due, "done before --resume")
                log.info(
                    "Resuming: %d sources are done, and %d are left.",
                    len(job.earlier.done | job.earlier.failed),
                    len(job.sources),
                )
            yield job

    def _is_due(self, source: InputSource) -> bool:
        """A camera that failed has gone on filming, so it is tried again."""
        key = source_key(source.label)
        return key not in self.earlier.done and (source.live is not None or key not in self.earlier.failed)

    def _keep(self, is_wanted: Callable[[InputSource], bool], why_not: str) -> None:
        wanted = list(filter(is_wanted, self.sources))
        self.tally.skip("source", why_not, len(self.sources) - len(wanted))
        self.sources = wanted

    @property
    def files(self) -> ResultFiles | None:
        return self.folder.files if self.folder else None

    @property
    def formats(self) -> frozenset[ResultFormat]:
        return self.files.formats if self.files else frozenset()

    def record(self, rows: Rows) -> Rows:
        """Pass the rows on, counting them and writing the results."""
        total = len(self.sources) if all(source.is_image for source in self.sources) else None
        recorded = self.folder.record(rows) if self.folder else rows
        with closing(recorded):
            for row in track(recorded, "Predicting", total):
                if "error" in row:
                    self.failures += 1
                    self.tally.skip("source", "that could not be read in full", example=row["source"])
                elif "frame" in row:
                    self.tally.frames += 1
                else:
                    self.tally.images += 1
                yield row
