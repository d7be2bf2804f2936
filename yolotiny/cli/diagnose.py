from dataclasses import asdict

from yolotiny.cli import flags
from yolotiny.cli.output import print_json


def command(
    bundle: flags.Bundle,
    images: flags.Images = None,
    data: flags.Data = None,
    split: flags.Split = None,
    as_json: flags.Json = False,
) -> None:
    """Find wrong anchors, masks, normalisation or label order, and print the command that mends them."""
    from yolotiny.support.text import printable
    from yolotiny.tasks.diagnose import diagnose

    result = diagnose(bundle, images=images, data=data, split=split)
    if as_json:
        print_json(asdict(result))
    else:
        print(
            printable("\n".join([*result.notes, f"Run: {result.command}" if result.command else "Nothing to change."]))
        )
