"""Pretraining's input pipeline on NVIDIA DALI. With a GPU it decodes there; without one it runs on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolotiny.errors import YolotinyError, gist
from yolotiny.extras import require
from yolotiny.images.loading import load_image, read_image_header
from yolotiny.spec.preprocessing import Channels, Preprocessing
from yolotiny.training.augment import centre_window

# An image, and the number of its class.
Labelled = tuple[Path, int]
# From the reader's JPEGs, to images of the final size and whether to mirror each.
_Steps = Callable[[Any], tuple[Any, Any]]
_COLOUR_SPREAD = 0.4


@dataclass(frozen=True)
class DaliLoader:
    """Yields batches of normalised images [N, C, H, W] and labels [N, 1], as the built-in loader does."""

    preprocessing: Preprocessing
    size: tuple[int, int]
    gpu: int | None
    threads: int

    @property
    def _dali(self) -> Any:
        return require("nvidia.dali", "--loader dali")

    @property
    def _decoding(self) -> dict[str, object]:
        return {"device": "cpu" if self.gpu is None else "mixed", "output_type": self._dali.types.RGB}

    def _resized(self, images: Any) -> Any:
        # OpenCV's linear resizing does not smooth first.
        linear = self._dali.types.INTERP_LINEAR
        return self._dali.fn.resize(images, size=self.size[::-1], interp_type=linear, antialias=False)

    def _normalised(self, images: Any, mirror: Any) -> Any:
        fn = self._dali.fn
        types = self._dali.types
        steps = self.preprocessing
        if steps.planes == 1 or steps.channels is Channels.BGR:
            wanted = types.GRAY if steps.planes == 1 else types.BGR
            images = fn.color_space_conversion(images, image_type=types.RGB, output_type=wanted)
        mean, divisor = steps.mean_and_divisor
        return fn.crop_mirror_normalize(
            images, mean=mean.tolist(), std=divisor.tolist(), mirror=mirror, output_layout="CHW"
        )

    def _run(self, items: Sequence[Labelled], batch: int, seed: int, steps: _Steps) -> Iterator[list[np.ndarray]]:
        dali = self._dali
        pipeline = dali.Pipeline(batch_size=batch, num_threads=max(self.threads, 1), device_id=self.gpu, seed=seed)
        with pipeline:
            files = [str(path.absolute()) for path, _ in items]
            jpegs, labels = dali.fn.readers.file(files=files, labels=[label for _, label in items], pad_last_batch=True)
            pipeline.set_outputs(self._normalised(*steps(jpegs)), labels)
        for start in range(0, len(items), batch):
            try:
                images, labels = pipeline.run()
            except RuntimeError as error:
                # Our own reader names a damaged image, and its cause.
                for path, _ in items[start:]:
                    load_image(path)
                raise YolotinyError(f"DALI failed: {gist(error)}. Use --loader builtin.") from error
            count = min(batch, len(items) - start)
            yield [np.array(images.as_cpu().as_tensor())[:count], np.array(labels.as_tensor())[:count].astype(np.int64)]

    def training(self, shard: Sequence[Labelled], batch: int, seed: int, flip: float) -> Iterator[list[np.ndarray]]:
        """Read one rank's shard in its order, with a random crop, colour jitter and mirroring."""
        fn = self._dali.fn
        aspect = self.size[0] / self.size[1]

        def steps(jpegs: Any) -> tuple[Any, Any]:
            shapes = {"random_area": [0.08, 1.0], "random_aspect_ratio": [aspect * 3 / 4, aspect * 4 / 3]}
            images = self._resized(fn.decoders.image_random_crop(jpegs, **shapes, **self._decoding))
            factors = {
                name: fn.random.uniform(range=[1 - _COLOUR_SPREAD, 1 + _COLOUR_SPREAD])
                for name in ("brightness", "contrast", "saturation")
            }
            return fn.color_twist(images, **factors), fn.random.coin_flip(probability=flip)

        return self._run(shard, batch, seed, steps)

    def centre_crops(self, items: Sequence[Labelled], batch: int) -> Iterator[list[np.ndarray]]:
        """Read images in order, each cut to the very window that the built-in loader cuts."""
        fn = self._dali.fn
        windows = [
            np.array(centre_window(*read_image_header(path).upright_size, self.size), np.int32) for path, _ in items
        ]

        def steps(jpegs: Any) -> tuple[Any, Any]:
            window = fn.external_source(lambda sample: windows[min(sample.idx_in_epoch, len(items) - 1)], batch=False)
            images = fn.decoders.image(jpegs, jpeg_fancy_upsampling=True, **self._decoding)
            return self._resized(fn.slice(images, start=window[:2], shape=window[2:], axis_names="WH")), 0

        return self._run(items, batch, 0, steps)
