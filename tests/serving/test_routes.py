from collections import Counter

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import IMAGES, LABELS
from yolotiny.bundle.bundle import open_bundle
from yolotiny.errors import YolotinyError
from yolotiny.predicting.opening import EngineChoices, open_engine
from yolotiny.predicting.query import Query
from yolotiny.serving.dispatching import Dispatcher
from yolotiny.serving.options import ServeOptions
from yolotiny.serving.routes import build_api

IMAGE = IMAGES[1].read_bytes()


@pytest.fixture(scope="module")
def client(letterboxed):
    limits = ServeOptions("", token="s3cret", max_body_mb=0.1).limits
    api = build_api(open_engine(open_bundle(letterboxed), EngineChoices()), limits)
    return TestClient(api, headers={"Authorization": "Bearer s3cret"})


def test_a_body_or_a_form_gives_predicts_json(client, cli, letterboxed):
    (expected,) = cli("predict", letterboxed, IMAGES[1], "--score", 0.1, "--json").lines
    assert client.post("/predict?score=0.1", content=IMAGE).json() == {**expected, "source": "request"}
    assert client.post("/predict?score=0.1", files={"file": ("a.jpg", IMAGE)}).json() == {
        **expected,
        "source": "a.jpg",
    }


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"content": b""}, 400),
        ({"content": IMAGE[:2000]}, 400),
        ({"content": str(IMAGES[0])}, 400),
        ({"json": {"url": "http://127.0.0.1:9/a.jpg"}}, 400),
        ({"content": IMAGE, "params": {"score": "nan"}}, 400),
        ({"content": IMAGE, "params": {"threshold": "0.9"}}, 400),
        ({"files": {"file": ("a.jpg", IMAGE)}, "data": {"score": "0.9"}}, 400),
        ({"content": IMAGE, "params": {"classes": "sqare"}}, 400),
        ({"content": b"--x", "headers": {"content-type": "multipart/form-data"}}, 400),
        ({"content": bytes(100_001)}, 413),
        ({"content": iter([bytes(60_000)] * 2)}, 413),
        ({"content": IMAGE, "headers": {"Authorization": "Bearer wrong"}}, 401),
    ],
)
def test_refusals(client, options, status):
    reply = client.post("/predict", **options)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_only_health_and_the_documentation_are_open(client):
    statuses = [client.get(path, headers={"Authorization": ""}).status_code for path in ("/health", "/docs", "/model")]
    assert statuses == [200, 200, 401]
    assert client.get("/openapi.json").json()["paths"].keys() == {"/predict", "/health", "/model"}


def test_classes_on_the_route(client):
    def labels(query):
        return sorted(found["label"] for found in client.post(f"/predict?{query}", content=IMAGE).json()["detections"])

    assert set(labels("")) == set(LABELS)
    assert set(labels("classes=square,triangle&class_score=triangle=1")) == {"square"}


def test_metrics_count_the_answers(client):
    def counts():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return Counter({(one.name, *one.labels.values()): one.value for family in families for one in family.samples})

    before = counts()
    client.post("/predict", content=IMAGE)
    client.post("/predict", content=b"junk")
    added = counts() - before
    keys = [
        ("yolotiny_requests_total", "200"),
        ("yolotiny_requests_total", "400"),
        ("yolotiny_detections_total", "circle"),
    ]
    assert [added[key] for key in keys] == [1, 1, 2]


def test_the_docs_page_loads_nothing_and_lists_each_parameter_that_is_taken(client):
    page = client.get("/docs").text
    assert ("<script" in page, "//" in page) == (False, False)
    for name, value in {
        "score": 0.5,
        "nms": 0.5,
        "classes": "circle",
        "class_score": "circle=1",
        "agnostic": 1,
    }.items():
        assert f"?{name}=" in page
        assert client.post("/predict", content=IMAGE, params={name: value}).status_code == 200


def test_requests_that_wait_together_each_get_their_own_answer(letterboxed):
    engine = open_engine(open_bundle(letterboxed), EngineChoices(threads=1))
    dispatcher = Dispatcher(engine, max_batch=8, max_queue=64)
    bodies = [b"junk" if place % 5 == 2 else path.read_bytes() for place, path in enumerate(IMAGES)]
    answers = [dispatcher.submit(body, Query(engine.spec)) for body in bodies]
    for body, answer in zip(bodies, answers, strict=True):
        if body == b"junk":
            assert isinstance(answer.exception(), YolotinyError)
        else:
            assert answer.result().boxes == pytest.approx(engine.detect(engine.load(body), engine.spec).boxes, abs=0.01)
