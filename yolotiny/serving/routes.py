"""The HTTP interface, as a plain FastAPI application."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException as AnyHttpError
from starlette.formparsers import MultiPartException, MultiPartParser

from yolotiny import __version__
from yolotiny.predicting.results import Row

# From an image's bytes, the score and the NMS threshold, to its result or a row with an `error`.
Detect = Callable[[bytes, float | None, float | None], Awaitable[Row]]

_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY}}},
    },
}


class Detection(BaseModel):
    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]


class Prediction(BaseModel):
    source: str
    width: int
    height: int
    detections: list[Detection]


class Refusal(BaseModel):
    error: str


def token_digest(token: str) -> bytes:
    """Only this reaches Ray, whose dashboard and logs may show an actor's arguments."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


async def _read_image(request: Request, limit: int) -> tuple[str, bytes]:
    too_large = HTTPException(413, f"The request is larger than {limit:,} bytes. Send a smaller image.")
    if (declared := request.headers.get("content-length", "")).isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return "request", bytes(body)

    async def replay() -> Any:
        yield bytes(body)

    try:
        form = await MultiPartParser(request.headers, replay(), max_files=1).parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(
            400, f"The form cannot be read ({error}). Send one image, as a file or as the whole body."
        ) from error
    try:
        upload = next((value for value in form.values() if isinstance(value, UploadFile)), None)
        if upload is None:
            raise HTTPException(400, "The form holds no file. Send one image, as a file or as the whole body.")
        return upload.filename or "request", await upload.read()
    finally:
        await form.close()


def build_api(detect: Detect, describe: Callable[[], dict[str, Any]], digest: bytes | None, max_bytes: int) -> FastAPI:
    api = FastAPI(title="yolotiny", version=__version__, redoc_url=None)

    async def authorise(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (given and hmac.compare_digest(token_digest(given.credentials), digest or b"")):
            raise HTTPException(401, "Send the token as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    guards = [Depends(authorise)] if digest else []

    @api.exception_handler(AnyHttpError)
    async def refuse(_: Request, error: AnyHttpError) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @api.exception_handler(RequestValidationError)
    async def refuse_query(_: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"error": "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors())}, 400)

    refusals = {400: "Not a readable image", 401: "Wrong token", 413: "Too large"}
    responses: dict[int | str, Any] = {code: {"model": Refusal, "description": text} for code, text in refusals.items()}
    responses[503] = {"description": "Overloaded: try again later"}

    @api.post(
        "/predict",
        dependencies=guards,
        response_model=Prediction,
        responses=responses,
        openapi_extra={"requestBody": _BODY},
    )
    async def predict(
        request: Request,
        score: Annotated[float | None, Query(ge=0, le=1)] = None,
        nms: Annotated[float | None, Query(ge=0, le=1)] = None,
    ) -> Row:
        """Detect objects in one image, sent as the whole body or as a form's file."""
        source, data = await _read_image(request, max_bytes)
        if "error" in (row := await detect(data, score, nms)):
            raise HTTPException(400, row["error"])
        return {"source": source, **row}

    @api.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded. Needs no token."""
        return {"status": "ok"}

    @api.get("/model", dependencies=guards)
    async def model() -> dict[str, Any]:
        """The labels, the settings, and what runs the model."""
        return describe()

    return api
