"""A temporary folder that lasts for as long as something refers to it."""

import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """Keep this beside the paths that lead into it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="yolotiny-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
