import os
from typing import Annotated

from yolotiny.cli import flags
from yolotiny.cli.config import DeployConfig, read_project
from yolotiny.cli.flags import option
from yolotiny.cli.output import print_json

_USUAL_CONFIG = "yolotiny.toml"


def command(
    bundle: flags.Bundle,
    target: Annotated[str, option("--target", "NAME", "github-actions, docker, triton or ray-serve.")],
    out: Annotated[str, option("--out", "DIR", "The folder to write; for github-actions, your repository.")],
    config: DeployConfig = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Write Docker, Triton, Ray or CI files. For a device, see `export`."""
    from yolotiny.tasks.deploy import deploy

    if config is None and target.strip().lower() == "github-actions" and os.path.isfile(_USUAL_CONFIG):
        config = _USUAL_CONFIG
    written, next_step = deploy(bundle, target, out, read_project(config) if config else None, overwrite=overwrite)
    if as_json:
        print_json({"written": written, "next": next_step})
    else:
        print(*(f"Wrote {path}" for path in written), f"Next: {next_step}", sep="\n")
