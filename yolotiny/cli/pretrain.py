from typing import Annotated, Any

from yolotiny.cli.flags import option
from yolotiny.cli.training_flags import start, with_shared_flags


@with_shared_flags
def command(
    data: Annotated[
        str | None, option("--data", "DIR", "A folder for each class, or train/ and val/ with such folders.")
    ] = None,
    size: Annotated[str | None, option("--size", "224|WxH", "The size of the crops.")] = None,
    **shared: Any,
) -> None:
    """Train the backbone as a classifier, as a start for `train`."""
    start("classify", {"data": data, "size": size, **shared})
