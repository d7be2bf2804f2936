"""How the user asks for a bundle to be served."""

import hashlib
import math
from dataclasses import dataclass

from yolotiny.errors import YolotinyError


def token_digest(token: str) -> bytes:
    """Hash a token. Only this is passed on, since Ray's dashboard and logs may show an actor's arguments."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


@dataclass(frozen=True)
class RequestLimits:
    """What one copy of the model takes on, and from whom."""

    max_batch: int
    max_queue: int
    max_body_bytes: int
    token_digest: bytes | None


@dataclass(frozen=True)
class ServeOptions:
    """The flags of `yolotiny serve`."""

    bundle: str
    token: str | None = None
    replicas: int = 1
    max_batch: int = 8
    max_queue: int = 64
    max_body_mb: float = 20
    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.token is not None and not self.token.strip():
            raise YolotinyError("--token is empty, which would let everyone in. Give a token, or leave the flag out.")

    @property
    def limits(self) -> RequestLimits:
        """The limits of each replica. They share the queue's length between them."""
        digest = token_digest(self.token) if self.token else None
        return RequestLimits(
            self.max_batch, math.ceil(self.max_queue / self.replicas), int(self.max_body_mb * 1e6), digest
        )
