"""Receive an image, within a size and a deadline."""

import asyncio
import time
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from yolotiny.errors import some

# The longest pause within an upload, and the longest upload.
STALL_SECONDS = 10.0
UPLOAD_SECONDS = 120.0
_ONE_IMAGE = "Send one image, as a file or as the whole body."


async def _body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The request is larger than {limit:,} bytes. Send a smaller image.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    deadline = time.monotonic() + UPLOAD_SECONDS
    stalled = HTTPException(408, "The upload stalled. Send it again.", {"Connection": "close"})
    body = bytearray()
    # Each timed wait costs a task, and `request.stream()` would need two more for every request.
    while True:
        try:
            message = await asyncio.wait_for(request.receive(), min(STALL_SECONDS, deadline - time.monotonic()))
        except asyncio.TimeoutError:
            raise stalled from None
        if message["type"] == "http.disconnect":
            raise stalled
        body += message.get("body", b"")
        if len(body) > limit:
            raise too_large
        if not message.get("more_body"):
            return bytes(body)


async def _file_in_form(request: Request, body: bytes) -> tuple[str, bytes]:
    async def replay() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(request.headers, replay(), max_files=1).parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be read ({error}). {_ONE_IMAGE}") from error
    try:
        upload = next((value for value in form.values() if isinstance(value, UploadFile)), None)
        if upload is None:
            raise HTTPException(400, f"The form holds no file. {_ONE_IMAGE}")
        if fields := [name for name, value in form.multi_items() if value is not upload]:
            raise HTTPException(
                400, f"The form's {some(fields)} would be ignored. Put parameters in the URL: ?score=0.5"
            )
        return upload.filename or "request", await upload.read()
    finally:
        await form.close()


async def read_image(request: Request, limit: int) -> tuple[str, bytes]:
    """Return the name and the bytes of the image in a request."""
    body = await _body(request, limit)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await _file_in_form(request, body)
    return "request", body
