"""The HTTP interface, as a plain FastAPI application."""

import asyncio
import hmac
import time
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi import Query as Parameter
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException as AnyHttpError

from yolotiny.bundle.records import settings_to_plain
from yolotiny.errors import YolotinyError, some
from yolotiny.files.text import printable
from yolotiny.predicting.engine import Engine
from yolotiny.predicting.query import Query
from yolotiny.serving.dispatching import Dispatcher, OverloadedError
from yolotiny.serving.docs_page import docs_page
from yolotiny.serving.metrics import Metrics
from yolotiny.serving.options import RequestLimits, token_digest
from yolotiny.serving.uploads import read_image
from yolotiny.version import __version__

_REFUSALS = {
    400: "Not a readable image, or an unusable parameter",
    401: "Wrong token",
    408: "The upload stalled",
    413: "Too large",
    503: "Overloaded: try again later",
}
_PARAMETERS = ("score", "nms", "classes", "class_score", "agnostic")
# Where OTEL_ variables are set for another program, FastAPI would send each request's details to their address.
_NO_TELEMETRY: Any = {"auto_configure": False, "tracing": False, "metrics": False, "logs": False}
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


def _description(engine: Engine) -> dict[str, object]:
    recorded = settings_to_plain(engine.spec)
    return {
        **{key: recorded[key] for key in ("architecture", "labels", "anchors", "masks", "preprocessing", "thresholds")},
        "sha256": engine.sessions[0].artifact.sha256,
        "backend": engine.plan.backend.value,
        "device": str(engine.plan.device),
        "precision": str(engine.plan.precision),
    }


def _guards(digest: bytes | None) -> list[Any]:
    """Return the dependencies that demand the token, if there is one."""

    async def authorise(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (given and hmac.compare_digest(token_digest(given.credentials), digest or b"")):
            raise HTTPException(401, "Send the token as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    return [Depends(authorise)] if digest else []


def _word_refusals(api: FastAPI, metrics: Metrics) -> None:
    """Answer every refusal with {"error": ...}, and count those of /predict."""

    def refusal(request: Request, status: int, text: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        if request.url.path.endswith("/predict"):
            metrics.count_request(status)
        return JSONResponse({"error": printable(text)}, status, headers)

    @api.exception_handler(AnyHttpError)
    async def refuse(request: Request, error: AnyHttpError) -> JSONResponse:
        return refusal(request, error.status_code, error.detail, error.headers)

    @api.exception_handler(RequestValidationError)
    async def refuse_query(request: Request, error: RequestValidationError) -> JSONResponse:
        return refusal(request, 400, "; ".join(f"{entry['loc'][-1]}: {entry['msg']}" for entry in error.errors()))

    @api.exception_handler(YolotinyError)
    async def refuse_input(request: Request, error: YolotinyError) -> JSONResponse:
        return refusal(request, 400, str(error))

    @api.exception_handler(OverloadedError)
    async def refuse_overload(request: Request, _: OverloadedError) -> JSONResponse:
        return refusal(request, 503, "Too many requests are waiting. Try again later.", {"Retry-After": "1"})


def build_api(engine: Engine, limits: RequestLimits) -> FastAPI:
    """Return the application. A request takes a place in the queue only once all of it has arrived."""
    api = FastAPI(title="yolotiny", version=__version__, docs_url=None, redoc_url=None, telemetry=_NO_TELEMETRY)
    dispatcher = Dispatcher(engine, limits.max_batch, limits.max_queue)
    metrics = Metrics(lambda: dispatcher.unanswered)
    guards = _guards(limits.token_digest)
    _word_refusals(api, metrics)

    @api.post(
        "/predict",
        dependencies=guards,
        response_model=Prediction,
        responses={status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()},
        openapi_extra={"requestBody": _BODY},
    )
    async def predict(
        request: Request,
        score: Annotated[float | None, Parameter(ge=0, le=1, description="The confidence threshold")] = None,
        nms: Annotated[float | None, Parameter(ge=0, le=1, description="The IoU threshold of NMS")] = None,
        classes: Annotated[list[str] | None, Parameter(description="Report only these: a,b")] = None,
        class_score: Annotated[
            list[str] | None, Parameter(description="A confidence threshold for one class: a=0.6")
        ] = None,
        agnostic: Annotated[bool, Parameter(description="Let different classes suppress each other")] = False,
    ) -> Response:
        """Detect objects in one image, sent as the whole body or as a form's file."""
        start = time.perf_counter()
        if unknown := [name for name in request.query_params if name not in _PARAMETERS]:
            raise HTTPException(400, f"There is no parameter {some(unknown)}. Use: {', '.join(_PARAMETERS)}.")
        source, data = await read_image(request, limits.max_body_bytes)
        query = Query.of(engine.spec, score, nms, None, classes, class_score, agnostic)
        found = await asyncio.wrap_future(dispatcher.submit(data, query))
        metrics.count_request(200)
        metrics.count_answer(time.perf_counter() - start, found.labels.tolist())
        return JSONResponse({"source": source, **found.to_json()})

    @api.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded. Needs no token."""
        return {"status": "ok"}

    @api.get("/model", dependencies=guards)
    async def model() -> dict[str, object]:
        """The labels, the settings, and what runs the model."""
        return _description(engine)

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(docs_page(api.openapi()))

    @api.get("/metrics", dependencies=guards, include_in_schema=False)
    async def counts() -> Response:
        return Response(metrics.text(), media_type=metrics.content_type)

    return api
