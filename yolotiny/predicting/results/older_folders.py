"""Work out which files `predict` wrote into a folder that has no ledger, as releases 1 and 2 left them."""

import re
from pathlib import Path

from yolotiny.datasets.prediction_folders import result_files
from yolotiny.files.disk import file_sha256, files_in
from yolotiny.predicting.results.formats import read_rows
from yolotiny.predicting.results.ledger import write_ledger

_TABLES = (".jsonl", ".coco.json", ".parquet", ".csv")
_OF_ONE_SOURCE = re.compile(r"(labels/.*\.txt|Annotations/.*\.xml|.*\.(jpg|png|mp4))")
# No content has this hash, so the file counts as changed.
_CHANGED = "changed"


def adopt(folder: Path) -> None:
    """Write the ledgers. A source's files came before its line, so a label file that is newer has been corrected."""
    files = files_in(folder)
    for lines in result_files(folder):
        sources = {Path(row["source"]).stem for row in read_rows(lines, whole_lines_only=True)}
        hashes = {}
        for name, path in files.items():
            is_table = name in ("classes.txt", *(lines.stem + suffix for suffix in _TABLES))
            if is_table or (
                _OF_ONE_SOURCE.fullmatch(name) and sources & {path.stem, re.sub(r"(-\d+)+$", "", path.stem)}
            ):
                is_newer = path.stat().st_mtime > lines.stat().st_mtime
                hashes[name] = _CHANGED if is_newer and not is_table and path.suffix != ".mp4" else file_sha256(path)
        write_ledger(folder, lines.stem, hashes)
