"""An image of what the network sees: its input, one layer's channels, and each head's confidence."""

import cv2
import numpy as np

from yolotiny.bundle.bundle import Bundle
from yolotiny.errors import YolotinyError
from yolotiny.grids import channel_grid, image_grid
from yolotiny.images.loading import ImageLike, load_image
from yolotiny.network.network import Network
from yolotiny.network.numpy_ops import forward
from yolotiny.spec.heads.cells import confidence_map


def _find_layer(network: Network, layer: str | None) -> tuple[int, str]:
    names = {block.name: block.index for block in network.live_blocks}
    name = (layer or list(names)[min(2, len(names) - 1)]).strip().lower()
    if name in names:
        return names[name], name
    if name.isdecimal() and int(name) in network.ancestors(head.index for head in network.heads):
        return int(name), f"layer {name}"
    raise YolotinyError(
        f"{network.name} computes no layer {layer!r}. Give a layer's number or one of: {', '.join(names)}."
    )


def feature_image(bundle: Bundle, image: ImageLike, layer: str | None, limit: int) -> np.ndarray:
    """Draw the input, each head's confidence on top of it, and up to `limit` channels of one layer."""
    model = bundle.read_model("`features`")
    spec = model.spec
    network = model.network
    steps = spec.preprocessing
    index, title = _find_layer(network, layer)
    x = steps.to_input(steps.fit(load_image(image))[0][None])
    features, *heads = forward(network, model.weights, x, [index, *(head.index for head in network.heads)])
    seen = steps.to_pixels(x[0])
    tiles = [seen]
    captions = ["input"]
    for name, head, output in zip(network.layout.names, network.heads, heads, strict=True):
        confidence = confidence_map(output[0], head.layer)
        levels = cv2.resize((confidence * 255).astype(np.uint8), spec.size, interpolation=cv2.INTER_NEAREST)
        tiles.append(cv2.addWeighted(seen, 0.4, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.6, 0))
        captions.append(f"{name} confidence, stride {head.stride}")
    count, height, width = features.shape[1:]
    heading = f"{title}: {min(limit, count)} of {count} channels, {width}x{height}"
    return image_grid([image_grid(tiles, captions, 1), channel_grid(features[0], limit=limit)], ["", heading], 2)
