import pytest
from fastapi.testclient import TestClient

from tests.helpers import IMAGES
from yolotiny.bundle.bundle import open_bundle
from yolotiny.cluster.serving import _answer
from yolotiny.predicting.engine import Engine, EngineChoices
from yolotiny.serving.routes import build_api, token_digest

PICTURE = IMAGES[1].read_bytes()


@pytest.fixture(scope="module")
def client(letterboxed):
    engine = Engine(open_bundle(letterboxed), EngineChoices())

    async def detect(*request):
        return _answer(engine, [request])[0]

    return TestClient(
        build_api(detect, dict, token_digest("s3cret"), 100_000), headers={"Authorization": "Bearer s3cret"}
    )


def test_a_body_or_a_form_gives_predicts_json(client, cli, letterboxed):
    (expected,) = cli("predict", letterboxed, IMAGES[1], "--score", 0.1, "--json").lines
    assert client.post("/predict?score=0.1", content=PICTURE).json() == {**expected, "source": "request"}
    assert client.post("/predict?score=0.1", files={"file": ("a.jpg", PICTURE)}).json() == {
        **expected,
        "source": "a.jpg",
    }


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"content": b""}, 400),
        ({"content": PICTURE[:2000]}, 400),
        ({"content": str(IMAGES[0])}, 400),
        ({"json": {"url": "http://127.0.0.1:9/a.jpg"}}, 400),
        ({"content": PICTURE, "params": {"score": "nan"}}, 400),
        ({"content": b"--x", "headers": {"content-type": "multipart/form-data"}}, 400),
        ({"content": bytes(100_001)}, 413),
        ({"content": iter([bytes(60_000)] * 2)}, 413),
        ({"content": PICTURE, "headers": {"Authorization": "Bearer wrong"}}, 401),
    ],
)
def test_refusals(client, options, status):
    reply = client.post("/predict", **options)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_only_health_and_the_documentation_are_open(client):
    statuses = [client.get(path, headers={"Authorization": ""}).status_code for path in ("/health", "/docs", "/model")]
    assert statuses == [200, 200, 401]
    assert client.get("/openapi.json").json()["paths"].keys() == {"/predict", "/health", "/model"}
