from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json


def command(
    bundle: flags.Bundle,
    target: Annotated[str, option("--target", "NAME", "github-actions, docker, triton or ray-serve.")],
    out: Annotated[str, option("--out", "DIR", "A new or empty folder to write to.")],
    as_json: flags.Json = False,
) -> None:
    """Verify a bundle, and write what a deployment target needs."""
    from yolotiny.tasks.deploy import deploy

    written, next_step = deploy(bundle, target, out)
    if as_json:
        print_json({"written": written, "next": next_step})
    else:
        print(*(f"Wrote {path}" for path in written), f"Next: {next_step}", sep="\n")
