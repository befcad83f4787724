"""Serves a verified model over HTTP. No request is logged, and none of the model's code is run."""

import asyncio
import ipaddress
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import pandas as pd
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from fedml_ops.common.errors import InputError, RefusedError, cause_of
from fedml_ops.config.settings import Settings
from fedml_ops.model.adapter import NO_GUARANTEE
from fedml_ops.registry import files, forms
from fedml_ops.registry.locations import opened, personal_payload
from fedml_ops.registry.verification import verified
from fedml_ops.reporting.report import Paragraph, Report, as_warnings
from fedml_ops.serving import Predictor, TextGenerator
from fedml_ops.serving.completions import Completion, RequestError
from fedml_ops.serving.runtime import answered
from fedml_ops.tasks import checked_policy

MOST_BYTES = 8 * 2**20
"""Of a request."""
_SHORTEST_KEY = 16
_STOPPING = "The server is stopping. Send the request again later."


@contextmanager
def listening(
    model: str, host: str, port: int, policy: Path | None, beams: int | None
) -> Iterator[tuple[Report, Callable[[], None]]]:
    """What to tell the user, and a function that answers requests until it is interrupted."""
    secret = Settings.load().api_key
    key = secret.get_secret_value() if secret else None
    if (key or not _is_loopback(host)) and len(key or "") < _SHORTEST_KEY:
        raise InputError(
            f"Serving on {host} needs an API key of at least {_SHORTEST_KEY} characters. Set "
            "FEDML_OPS_API_KEY to one, such as what `openssl rand -hex 24` prints."
        )
    with _socket(host, port) as listener, _checked(model, policy) as (payload, name, findings):
        predictor = forms.load_predictor(payload, beams=beams)
        app = application(predictor, name, key)
        app.state.server = server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        paths = "/invocations" + (" and /v1" if forms.task_served(predictor).chats else "")
        report = [*findings, Paragraph(f"Serving {paths} at {address}. Ctrl-C stops.")]
        with suppress(KeyboardInterrupt):
            yield report, lambda: server.run([listener])


@contextmanager
def _checked(model: str, policy: Path | None) -> Iterator[tuple[Path, str, Report]]:
    """The folder to load, the model's name, and what to say of it."""
    if personal := personal_payload(model):
        if policy:
            raise RefusedError(
                f"{model} is a personal model, and meets no policy. Remove --policy."
            )
        yield personal, Path(model).resolve().name, as_warnings([NO_GUARANTEE])
        return
    with opened(model) as (folder, identity):
        verification = verified(folder, identity, checked_policy(policy) if policy else None)
        yield folder / files.PAYLOAD, verification.certificate.name, verification.report()


def _socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause_of(error)}. Choose another --port."
        ) from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def application(predictor: Predictor | TextGenerator, name: str, key: str | None) -> FastAPI:
    """The model answers one request at a time."""

    async def admitted(request: Request) -> None:
        """Without a key, a web page could reach loopback under a host name of its own."""
        given = request.headers.get("authorization", "").encode()
        if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise HTTPException(401, "Send the API key, as `Authorization: Bearer KEY`.")
        if not key and not _is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "Call it by a loopback address, or set FEDML_OPS_API_KEY.")

    app, worker = FastAPI(openapi_url=None), ThreadPoolExecutor(1)
    routes = APIRouter(dependencies=[Depends(admitted)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.post("/invocations")
    async def invocations(request: Request) -> Response:
        if "messages" in (body := await _body(request)) and forms.task_served(predictor).chats:
            raise RequestError("Send a chat to /v1/chat/completions.")
        rows = worker.submit(_predictions, predictor, body)
        return JSONResponse({"predictions": await asyncio.wrap_future(rows)})

    if forms.task_served(predictor).chats:
        _add_chat(routes, cast(TextGenerator, predictor), name, worker)
    app.include_router(routes)
    app.add_exception_handler(HTTPException, _error)
    app.add_exception_handler(RequestError, _error)
    return app


def _add_chat(routes: APIRouter, writer: TextGenerator, name: str, worker: Executor) -> None:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "fedml-ops"}

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @routes.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise HTTPException(404, f"The only model here is {name!r}.")
        return card

    @routes.post("/v1/chat/completions")
    async def completions(request: Request) -> Response:
        completion = await asyncio.to_thread(writer.completion, await _body(request), name)
        job = _Job(completion, writer.model, worker, request.app.state.server)
        if completion.request.stream:
            return StreamingResponse(job.events(), media_type="text/event-stream")
        return JSONResponse(await job.whole(request))


class _Job:
    """A reply in the making. It is abandoned once its client has gone, or the server stops."""

    def __init__(
        self, completion: Completion, model: Any, worker: Executor, server: uvicorn.Server
    ) -> None:
        self._completion, self._model, self._worker = completion, model, worker
        self._server, self._is_wanted = server, True

    def _start(self, tell: Callable[[dict[str, Any]], object]) -> asyncio.Future[dict[str, Any]]:
        def told(chunk: dict[str, Any]) -> bool:
            self._is_wanted &= not self._server.should_exit
            if chunk and self._is_wanted:
                tell(chunk)
            return self._is_wanted

        return asyncio.wrap_future(self._worker.submit(self._completion.answer, self._model, told))

    async def whole(self, request: Request) -> dict[str, Any]:
        answer = self._start(lambda chunk: None)
        try:
            while not answer.done() and not await request.is_disconnected():
                await asyncio.wait([answer], timeout=0.2)
        finally:
            self._is_wanted = False
        if self._server.should_exit:
            raise HTTPException(503, _STOPPING)
        return await answer

    async def events(self) -> AsyncIterator[str]:
        chunks, loop = asyncio.Queue[dict[str, Any]](), asyncio.get_running_loop()
        answer = self._start(lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk))
        answer.add_done_callback(lambda _: chunks.put_nowait({}))
        try:
            while chunk := await chunks.get():
                yield f"data: {json.dumps(chunk)}\n\n"
        finally:
            self._is_wanted = False
        await answer
        ending = json.dumps({"error": {"message": _STOPPING}})
        yield f"data: {ending if self._server.should_exit else '[DONE]'}\n\n"


async def _body(request: Request) -> dict[str, Any]:
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Send JSON, with `Content-Type: application/json`.")
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MOST_BYTES:
            raise HTTPException(413, f"The request has over {MOST_BYTES // 2**20} MB. Shorten it.")
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(content), dict):
            return body
    raise RequestError("The request is no JSON object. Check its quotes and brackets.")


def _predictions(predictor: Predictor | TextGenerator, body: dict[str, Any]) -> Any:
    """For the bodies that MLflow's server takes."""
    example = json.dumps(
        {"inputs": {column: ["…"] for column in predictor.columns}}, ensure_ascii=False
    )
    try:
        if split := body.get("dataframe_split"):
            frame = pd.DataFrame(split["data"], columns=split["columns"], dtype=object)
        else:
            given = next(
                body[key] for key in ("inputs", "instances", "dataframe_records") if key in body
            )
            is_one = isinstance(given, dict) and not any(
                isinstance(v, list) for v in given.values()
            )
            frame = pd.DataFrame([given] if is_one else given, dtype=object)
        frame = frame[list(predictor.columns)]
    except (KeyError, TypeError, ValueError, StopIteration):
        raise RequestError(f"Send the texts as {example}.") from None
    try:
        return answered(frame, predictor.answers, predictor.outputs).to_dict("records")
    except ValueError as error:
        raise RequestError(f"A text is refused: {error}") from None


async def _error(request: Request, error: Exception) -> Response:
    """In the form of OpenAI's API."""
    status, message = 400, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    if message == "Not Found":
        paths = ", ".join(request.app.openapi()["paths"])
        message = f"There is no such path. This server has {paths}."
    details = {"message": message, "type": "invalid_request_error", "code": None}
    return JSONResponse({"error": details | {"param": getattr(error, "parameter", None)}}, status)
