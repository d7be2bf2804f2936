from typing import Annotated

from typer import Argument

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_written


def command(
    bundle: flags.Bundle,
    image: Annotated[str, Argument(metavar="IMAGE", help="The picture to look at.")],
    out: Annotated[str, option("--out", "PNG", "The picture to write.")],
    layer: Annotated[
        str | None, option("--layer", "LAYER", "A name such as conv2d_4, or a cfg layer's number.")
    ] = None,
    limit: Annotated[int, option("--limit", "N", "The most channels to show.", min=1, max=1024)] = 64,
    as_json: flags.Json = False,
) -> None:
    """Draw the network's input, one layer's channels, and each head's confidence."""
    from yolotiny.bundle.bundle import open_bundle
    from yolotiny.support.files import protect_inputs
    from yolotiny.support.images import save_image
    from yolotiny.tasks.features import feature_image

    protect_inputs(out, image)
    save_image(out, feature_image(open_bundle(bundle), image, layer, limit))
    print_written(out, as_json)
