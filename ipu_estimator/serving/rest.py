"""The routes of TensorFlow Serving's REST API, on aiohttp."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any

from ipu_estimator.serving.batching import Batcher
from ipu_estimator.serving.limits import Limits, Refusal
from ipu_estimator.serving.protocol import PredictRequest, signature_defs
from ipu_estimator.serving.versions import Version, Versions
from ipu_ops import errors

try:
    from aiohttp import web
except ImportError as error:
    raise ImportError(
        "Serving needs the `serve` extra. Run `pip install aiohttp`, or from a clone "
        "`pip install '.[serve]'`."
    ) from error

_logger = logging.getLogger("ipu_estimator")
_MODEL = "/v1/models/{name:[^/:]+}"
_BODY_SECONDS = 30
_SHUTDOWN_SECONDS = 60
_OPEN_BODIES = 8  # All open requests together may hold this many bodies of the largest size.


class RestApi:
    """Answers the calls for one model, whose name is `name`."""

    def __init__(self, name: str, versions: Versions, limits: Limits) -> None:
        self._name, self._versions, self._limits = name, versions, limits
        self._batcher = Batcher()
        self._bodies: dict[object, bytearray] = {}  # One for each open `predict` call.
        self._is_stopping = False

    @contextlib.asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[None]:
        """Serves during the block, and then finishes the requests that are open."""
        app = web.Application(middlewares=[_errors_as_json])
        for model in (_MODEL, _MODEL + "/versions/{version:[0-9]{1,30}}"):
            app.router.add_get(model, self._status)
            app.router.add_get(f"{model}/metadata", self._metadata)
            app.router.add_post(f"{model}:predict", self._predict)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        try:
            await (site := web.SockSite(runner, listener, backlog=1024)).start()
            yield
            self._is_stopping = True
            await site.stop()
            # aiohttp's own shutdown would stop reading a body that is still on its way.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    while self._bodies:
                        await asyncio.sleep(0.01)
        finally:
            await runner.cleanup()
            await asyncio.to_thread(self._batcher.close)

    async def _status(self, request: web.Request) -> web.Response:
        wanted, current = self._wanted(request), self._versions.current
        states = {k: ("END", "UNKNOWN", x.message) for k, x in self._versions.failures.items()}
        if current:
            states[current.number] = "AVAILABLE", "OK", ""
        statuses = [
            {
                "version": str(n),
                "state": state,
                "status": {"error_code": code, "error_message": why},
            }
            for n, (state, code, why) in states.items()
            if wanted in (None, n)
        ]
        if not statuses:
            raise self._missing(wanted)
        return web.json_response({"model_version_status": statuses})

    async def _metadata(self, request: web.Request) -> web.Response:
        version = self._version(request)
        spec = {"name": self._name, "signature_name": "", "version": str(version.number)}
        metadata = {"signature_def": {"signature_def": signature_defs(version.model)}}
        return web.json_response({"model_spec": spec, "metadata": metadata})

    async def _predict(self, request: web.Request) -> web.Response:
        version = self._version(request)
        self._limits.check("max_request_bytes", request.content_length or 0, "bytes")
        if self._is_stopping:
            raise Refusal("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
        if len(self._bodies) >= self._limits.max_open_requests:
            raise _overloaded()
        self._bodies[key := object()] = body = bytearray()
        try:
            await self._read(request, body)
            call = PredictRequest.parse(body, version.model, self._limits)
            return web.json_response(call.answer(await self._batcher.run(version, call.arrays)))
        finally:
            del self._bodies[key]

    async def _read(self, request: web.Request, body: bytearray) -> None:
        room = _OPEN_BODIES * self._limits.max_request_bytes
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    self._limits.check("max_request_bytes", len(body) + len(chunk), "bytes or more")
                    if sum(map(len, self._bodies.values())) + len(chunk) > room:
                        raise _overloaded()
                    body += chunk
        except TimeoutError as error:
            message = f"The request's body did not arrive within {_BODY_SECONDS} seconds."
            raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from error
        except web.RequestPayloadError as error:
            raise Refusal(f"The request's body cannot be read: {error}") from error

    def _wanted(self, request: web.Request) -> int | None:
        """Checks the model's name in the URL, and returns the version there, if it has one."""
        if (name := request.match_info["name"]) != self._name:
            message = f"There is no model {name!r:.80}. This server has {self._name!r}."
            raise Refusal(message, HTTPStatus.NOT_FOUND)
        return int(request.match_info["version"]) if "version" in request.match_info else None

    def _version(self, request: web.Request) -> Version:
        wanted, current = self._wanted(request), self._versions.current
        if current is None or wanted not in (None, current.number):
            raise self._missing(wanted)
        return current

    def _missing(self, wanted: int | None) -> Refusal:
        if current := self._versions.current:
            message = f"Version {wanted} is not being served. Version {current.number} is."
            return Refusal(message, HTTPStatus.NOT_FOUND)
        return Refusal(f"The model {self._name!r} has no version yet.", HTTPStatus.NOT_FOUND)


def _overloaded() -> Refusal:
    return Refusal("The server is overloaded. Try again later.", HTTPStatus.SERVICE_UNAVAILABLE)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Callable[..., Awaitable[Any]]) -> Any:
    status: int
    try:
        return await handler(request)
    except Refusal as error:
        status, message = error.status, str(error)
    except errors.InvalidArgumentError as error:  # A check in the model, as of an id's range.
        status, message = HTTPStatus.BAD_REQUEST, str(error)
    except web.HTTPException as error:
        status = error.status
        message = (
            f"There is no call {request.method} {request.path:.200}. Use GET /v1/models/NAME, GET "
            "/v1/models/NAME/metadata or POST /v1/models/NAME:predict."
        )
    except Exception as error:
        _logger.exception("A request failed.")
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        message = f"The request failed with {type(error).__name__}. The server's log has the cause."
    headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else {}
    return web.json_response({"error": message}, status=status, headers=headers)
