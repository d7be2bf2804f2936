from dataclasses import asdict
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json


def command(
    bundle: flags.Bundle,
    images: flags.Images = None,
    data: flags.Data = None,
    split: flags.Split = None,
    sheet: Annotated[str | None, option("--sheet", "PNG", "Draw a few images under each likely setting.")] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Find wrong anchors, input or label order, when a bundle scores badly."""
    from yolotiny.arguments import call_with
    from yolotiny.files.text import printable
    from yolotiny.tasks.diagnose import diagnose

    result = call_with(diagnose, locals())
    if as_json:
        print_json(asdict(result))
        return
    untested = f"These settings were not tested, or the images did not settle them: {', '.join(result.untested)}."
    print(printable("\n".join([*result.notes, untested, result.advice])))
