"""Serves a workspace to a browser on the loopback interface."""

import logging
import socket
import webbrowser
from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING, Any

from tasksuite.core.errors import DivergedError, UsageError, require_extra
from tasksuite.readers.image_decoding import EncodedImage
from tasksuite.runs.candidates import ModelSource
from tasksuite.runs.records import CodePaths
from tasksuite.webapp.workspace import MAX_IMAGES, Workspace

if TYPE_CHECKING:
    from flask import Flask
    from werkzeug.serving import BaseWSGIServer

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 2**27
_MAX_TEXT_FIELDS = 8
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(workspace: Workspace) -> Flask:
    """Create the Flask application of the page.

    Every action is a POST of form data. The reply to a change, and to any request that fails, is JSON with the
    workspace's `state` and a list of `errors`, so that the page always shows what the server holds.
    """
    from flask import Flask, Response, abort, request
    from werkzeug.exceptions import HTTPException

    app = Flask(__name__, static_folder="page", static_url_path="/page")
    app.config.update(
        TRUSTED_HOSTS=[HOST, "localhost"],  # Prevents DNS rebinding.
        MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES,
        MAX_FORM_PARTS=MAX_IMAGES + _MAX_TEXT_FIELDS,
    )
    lock = Lock()

    def get_uploads() -> list[EncodedImage]:
        return [EncodedImage(file.filename or "image", file.read()) for file in request.files.getlist("images")]

    def create_reply(errors: list[str]) -> dict[str, Any]:
        return {"state": workspace.state, "errors": errors}

    change_handlers: dict[str, Callable[[Mapping[str, str]], object]] = {
        "add-class": lambda form: workspace.add_class(form["name"]),
        "rename-class": lambda form: workspace.rename_class(form["classId"], form["name"]),
        "delete-class": lambda form: workspace.delete_class(form["classId"]),
        "label-image": lambda form: workspace.label_image(form["imageId"], form.get("classId")),
        "delete-image": lambda form: workspace.delete_image(form["imageId"]),
        "undo": lambda form: workspace.undo_change(form["revisionId"]),
    }

    @app.before_request
    def require_same_origin() -> None:
        # A browser does not let another origin send a custom header without a CORS preflight, which fails here.
        if request.method == "POST" and "X-Tasksuite" not in request.headers:
            abort(403)

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/images/<image_id>.png")
    def get_thumbnail(image_id: str) -> Response:
        return Response(workspace.get_image(image_id).thumbnail, mimetype="image/png")

    @app.post("/state")
    def get_state() -> dict[str, Any]:
        is_current = request.form.get("revisionId") == workspace.state["revisionId"]
        return {"errors": []} if is_current else create_reply([])

    @app.post("/<action>")
    def apply_change(action: str) -> dict[str, Any]:
        if action not in change_handlers:
            abort(404)
        with lock:
            change_handlers[action](request.form)
            return create_reply([])

    @app.post("/add-images")
    def add_images() -> dict[str, Any]:
        uploads = get_uploads()
        with lock:
            errors = workspace.add_images(uploads, request.form.get("classId"), request.form.get("uploadId"))
            return create_reply(errors)

    @app.post("/classify")
    def classify_image() -> dict[str, Any]:
        uploads = get_uploads()
        if len(uploads) != 1:
            raise UsageError(f"classify takes one image; got {len(uploads)}.")
        with lock:
            return {"probabilities": list(workspace.classify_image(uploads[0]).items()), "errors": []}

    @app.post("/predictor")
    def download_predictor() -> Response:
        with lock:
            content = workspace.serialize_predictor(request.form["revisionId"])
        return Response(content, mimetype="application/octet-stream")

    @app.errorhandler(DivergedError)
    @app.errorhandler(UsageError)
    def report_refusal(error: Exception) -> tuple[dict[str, Any], int]:
        return create_reply([str(error)]), 400

    @app.errorhandler(413)
    def report_oversized_request(error: HTTPException) -> tuple[dict[str, Any], int]:
        return create_reply([f"A request holds at most {MAX_REQUEST_BYTES >> 20} MiB and {MAX_IMAGES:,} images."]), 413

    @app.errorhandler(500)
    def report_internal_error(error: HTTPException) -> tuple[dict[str, Any], int]:
        return create_reply(["The request failed, and nothing was changed. The terminal shows the error."]), 500

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    return app


def create_server(
    model_source: ModelSource, port: int, options: Mapping[str, Any] | None, code: CodePaths
) -> BaseWSGIServer:
    """Create a server that listens on `port`, for a new workspace. The arguments and errors are those of `teach`."""
    require_extra("flask", "teach", "The teaching page")
    from werkzeug.serving import WSGIRequestHandler, make_server

    class SilentRequestHandler(WSGIRequestHandler):
        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            pass

    if not 0 <= port < 2**16:
        raise UsageError(f"port must be from 0 to 65535; got {port}.")
    app = create_app(Workspace(model_source, options, code))
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port} ({error.strerror}). Choose another, or 0 for any.") from None
    with listener:
        return make_server(HOST, port, app, threaded=True, request_handler=SilentRequestHandler, fd=listener.fileno())


def teach(
    subject: ModelSource,
    *,
    port: int = 0,
    browser: bool = True,
    options: Mapping[str, Any] | None = None,
    code: CodePaths = (),
) -> None:
    """Serve the teaching page until the process is interrupted.

    Args:
        subject: A run on images, a learner that needs no training, or the path of a saved predictor.
        port: The port on 127.0.0.1. 0 selects any free port.
        browser: Whether to open the page in the default browser.
        options: As for `adapt`.
        code: As for `adapt`.

    Raises:
        UsageError: If `subject` does not classify images, the port is unavailable, or Flask is not installed.
    """
    with create_server(subject, port, options, code) as server, suppress(KeyboardInterrupt):
        url = f"http://{HOST}:{server.port}/"
        logger.info("Open %s to teach. Ctrl-C stops the server, so save the predictor first.", url)
        if browser:
            webbrowser.open(url)
        server.serve_forever()
