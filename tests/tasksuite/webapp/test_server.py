from io import BytesIO

import pytest

from tasksuite.webapp.server import create_app
from tasksuite.webapp.workspace import Workspace

pytest.importorskip("flask")
HEADERS = {"X-Tasksuite": "1"}


@pytest.fixture
def client():
    return create_app(Workspace("nearest")).test_client()


def test_requests_from_other_origins_are_refused(client):
    assert client.post("/state", headers=HEADERS).status_code == 200
    assert client.post("/add-class", data={"name": "a"}).status_code == 403
    assert client.post("/state", headers=HEADERS | {"Host": "other.example"}).status_code == 400


def test_state_is_omitted_when_revision_is_current(client):
    revision_id = client.post("/state", headers=HEADERS).json["state"]["revisionId"]
    assert "state" not in client.post("/state", data={"revisionId": revision_id}, headers=HEADERS).json


@pytest.mark.parametrize(
    ("action", "form", "message"),
    [
        ("delete-class", {"classId": "unknown"}, "no longer exists"),
        ("undo", {"revisionId": "unknown"}, "out of date"),
        ("predictor", {"revisionId": "unknown"}, "out of date"),
        ("classify", {}, "one image; got 0"),
    ],
)
def test_refusal_includes_current_state(client, action, form, message):
    response = client.post(f"/{action}", data=form, headers=HEADERS)
    assert response.status_code == 400
    assert message in response.json["errors"][0]
    assert response.json["state"]["classes"] == []


def test_oversized_request_is_refused_with_limit(client):
    client.application.config["MAX_CONTENT_LENGTH"] = 100
    response = client.post("/add-images", data={"images": (BytesIO(bytes(200)), "large.png")}, headers=HEADERS)
    assert response.status_code == 413
    assert "128 MiB" in response.json["errors"][0]


def test_internal_error_is_reported_as_json(client, monkeypatch):
    monkeypatch.setattr(Workspace, "add_class", lambda self, name: 1 / 0)
    response = client.post("/add-class", data={"name": "a"}, headers=HEADERS)
    assert response.status_code == 500
    assert "nothing was changed" in response.json["errors"][0]
