from typing import Annotated

from typer import Argument

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_written


def command(
    bundle: flags.Bundle,
    image: Annotated[str, Argument(metavar="IMAGE", help="The image to look at.")],
    out: Annotated[str, option("--out", "PNG", "The image to write.")],
    layer: Annotated[
        str | None, option("--layer", "LAYER", "A name such as conv2d_4, or a cfg layer's number.")
    ] = None,
    limit: Annotated[int, option("--limit", "N", "The most channels to show.", min=1, max=1024)] = 64,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Draw a layer's channels for one image, when `diagnose` finds nothing."""
    from yolotiny.bundle.bundle import open_bundle
    from yolotiny.files.outputs import OutputFile, require_place
    from yolotiny.images.loading import encode_image, image_suffix
    from yolotiny.tasks.features import feature_image

    require_place(out, image)
    encoded = encode_image(feature_image(open_bundle(bundle), image, layer, limit), image_suffix(out))
    OutputFile(out, overwrite).write(encoded)
    print_written(out, as_json)
