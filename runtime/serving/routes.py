"""The HTTP routes and their handlers."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json

from mmedge.runtime.batch_inference.stream import format_first_error
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.outputs import Output
from mmedge.runtime.serving.access import AccessMiddleware
from mmedge.runtime.serving.batching import DynamicBatcher, OutputColumns
from mmedge.runtime.serving.inference_protocol import (
    JSON_LENGTH_HEADER,
    MODEL_VERSION,
    InferenceRequest,
    build_model_metadata,
    decode_request,
    encode_response,
)
from mmedge.runtime.serving.json_parsing import parse_json
from mmedge.runtime.serving.limits import IDLE_TIMEOUT_SECONDS, LARGE_BODY_BYTES, RequestError
from mmedge.runtime.serving.metrics import ServerMetrics
from mmedge.runtime.serving.served_model import RequestRows, ServedModel, count_output_values
from mmedge.runtime.tables.row_batch import RowBatch

log = logging.getLogger(__name__)

type InferenceHandler = Callable[[web.Request, ServedModel, bytes], Awaitable[web.Response]]

_MAX_INLINE_SIZE = 1 << 14  # Bytes or values that take less time than a handoff to a thread.
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Routes:
    def __init__(
        self, model_names: Collection[str], access: AccessMiddleware, metrics: ServerMetrics
    ) -> None:
        self._model_names, self._access, self._metrics = model_names, access, metrics
        self.models: dict[str, ServedModel] = {}  # Those that have finished loading.
        self.batchers: dict[str, DynamicBatcher] = {}
        # One thread, so that large bodies neither crowd the GIL nor occupy the default executor.
        self._large_body_executor = ThreadPoolExecutor(1, "mmedge-body")

    def create_app(self) -> web.Application:
        app = web.Application(middlewares=[self._dispatch_request])
        handlers = {
            "infer": self._handle_infer,
            "predict": self._handle_predict,
            "embed": self._handle_embed,
        }
        for prefix in ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}"):
            for action, handler in handlers.items():
                app.router.add_post(f"{prefix}/{action}", self._wrap_inference_handler(handler))
            app.router.add_get(prefix, self._handle_model_metadata)
            app.router.add_get(f"{prefix}/ready", self._handle_model_ready)
        for path in ("/v2", "/v2/"):  # The specification's text and its OpenAPI file differ.
            app.router.add_get(path, self._handle_server_metadata)
        app.router.add_get("/v2/health/{state:live|ready}", self._handle_health)
        app.router.add_get("/metrics", self._handle_metrics)
        return app

    @web.middleware
    async def _dispatch_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if "state" not in request.match_info:  # A health probe carries no token.
                self._access.authenticate_request(request)
            return await handler(request)
        except Exception as error:
            return _build_error_response(request, error)

    async def _handle_health(self, request: web.Request) -> web.Response:
        state, is_loaded = request.match_info["state"], len(self.models) == len(self._model_names)
        return self._build_health_response(state, state == "live" or is_loaded, live=True)

    async def _handle_model_ready(self, request: web.Request) -> web.Response:
        name = self._get_model_name(request)
        return self._build_health_response("ready", name in self.models, name=name)

    def _build_health_response(
        self, state: str, is_healthy: bool, **fields: object
    ) -> web.Response:
        is_healthy = is_healthy and not (state == "ready" and self._access.is_closing)
        # The protocol reports false with a 4xx status.
        return _build_json_response({**fields, state: is_healthy}, 200 if is_healthy else 400)

    async def _handle_server_metadata(self, request: web.Request) -> web.Response:
        metadata = {
            "name": "mmedge",
            "version": version("mmedge"),
            "extensions": ["binary_tensor_data"],
            "models": list(self._model_names),
        }
        return _build_json_response(metadata)

    async def _handle_model_metadata(self, request: web.Request) -> web.Response:
        served = self._get_model(self._get_model_name(request))
        return _build_json_response(build_model_metadata(served))

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _get_model_name(self, request: web.Request) -> str:
        if (name := request.match_info["name"]) not in self._model_names:
            raise RequestError(
                404,
                f"There is no model {format_value(name)}. Expected one of "
                f"{list(self._model_names)}.",
            )
        if request.match_info.get("version", MODEL_VERSION) != MODEL_VERSION:
            raise RequestError(404, f"{name!r} has only the version {MODEL_VERSION}.")
        return name

    def _get_model(self, name: str) -> ServedModel:
        if name not in self.models:
            raise RequestError(503, f"{name!r} is still loading. Wait for /v2/health/ready.")
        return self.models[name]

    def _wrap_inference_handler(self, handler: InferenceHandler) -> Handler:
        """Adds admission control, reading of the body, and request metrics."""

        async def handle_request(request: web.Request) -> web.Response:
            name, start = self._get_model_name(request), time.perf_counter()
            try:
                with self._access.admit_request(request):
                    served = self._get_model(name)
                    self.batchers[name].check_capacity()
                    response = await handler(request, served, await self._access.read_body(request))
            except Exception as error:
                response = _build_error_response(request, error)
            self._metrics.record_request(name, response.status, time.perf_counter() - start)
            if (response.content_length or 0) > _MAX_INLINE_SIZE:
                _set_send_timeout(request)
            return response

        return handle_request

    async def _handle_infer(
        self, request: web.Request, served: ServedModel, body: bytes
    ) -> web.Response:
        def parse_body() -> tuple[InferenceRequest, RowBatch]:
            inference = decode_request(served, body, request.headers.get(JSON_LENGTH_HEADER))
            return inference, served.parse_request_rows(inference.rows, inference.output)

        inference, rows = await self._offload_if_large(len(body), parse_body)
        columns = await self._run_inference(served, rows, inference.output)
        if not inference.has_error_output and (error := format_first_error(columns[-1])):
            raise MmedgeError(error)
        message, binary = await self._offload_if_large(
            rows.row_count * count_output_values(inference.output),
            partial(encode_response, served, inference, columns),
        )
        if binary is None:
            return web.Response(body=message, content_type="application/json")
        return web.Response(body=message + binary, headers={JSON_LENGTH_HEADER: str(len(message))})

    async def _handle_predict(
        self, request: web.Request, served: ServedModel, body: bytes
    ) -> web.Response:
        if not served.model.spec.label:
            raise MmedgeError(f"{served.name!r} was trained without a label. Use /embed.")
        return await self._handle_json_rows(served, body, served.default_output)

    async def _handle_embed(
        self, request: web.Request, served: ServedModel, body: bytes
    ) -> web.Response:
        # In a query string, a plus sign decodes to a space, so the two must match each other.
        keys = [name.replace(" ", "+") for name in request.query.getall("of", [])]
        names = (embedding.name for embedding in served.model.spec.embeddings)
        names_by_key = {name.replace(" ", "+"): name for name in names}
        output = served.get_embedding_output([names_by_key.get(key, key) for key in keys])
        return await self._handle_json_rows(served, body, output)

    async def _handle_json_rows(
        self, served: ServedModel, body: bytes, output: Output
    ) -> web.Response:
        rows = await self._offload_if_large(
            len(body), lambda: served.parse_request_rows(_decode_json_rows(body), output)
        )
        columns = await self._run_inference(served, rows, output)

        def build_response() -> web.Response:
            names = output.schema.names
            # A generator, so that another thread can take the GIL between two rows.
            records = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            if error := format_first_error(columns[-1]):
                return _build_json_response({"error": error, "rows": records}, 400)
            return _build_json_response({"rows": records})

        return await self._offload_if_large(
            rows.row_count * count_output_values(output), build_response
        )

    async def _run_inference(
        self, served: ServedModel, rows: RowBatch, output: Output
    ) -> OutputColumns:
        try:
            return await self.batchers[served.name].submit_rows(rows, output)
        except RequestError:
            raise
        except MmedgeError as error:  # A server fault: invalid rows are reported in `error`.
            log.error(f"{served.name}: {error}")
            raise RequestError(500, str(error)) from error

    async def _offload_if_large[T](self, size: int, function: Callable[[], T]) -> T:
        if size <= _MAX_INLINE_SIZE:
            return function()
        executor = self._large_body_executor if size > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, function)


def _set_send_timeout(request: web.Request) -> None:
    """Linux then closes a connection whose client stops reading, which frees the response."""
    if (connection := request.get_extra_info("socket")) and hasattr(socket, "TCP_USER_TIMEOUT"):
        timeout_ms = 1000 * IDLE_TIMEOUT_SECONDS
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


def _decode_json_rows(body: bytes) -> RequestRows:
    rows = parse_json(body)
    if isinstance(rows, dict):
        rows = rows["rows"] if rows.keys() == {"rows"} else [rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise MmedgeError('Expected {"rows": [...]}, a list of rows, or one row: {"column": ...}.')
    return rows


def _build_json_response(message: Any, status: int = 200) -> web.Response:
    body, headers = to_json(message, inf_nan_mode="null"), _HEADERS_BY_STATUS.get(status)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _build_error_response(request: web.Request, error: Exception) -> web.Response:
    if isinstance(error, MmedgeError):
        message = str(error).encode(errors="backslashreplace").decode()
        status = error.status if isinstance(error, RequestError) else 400
    elif isinstance(error, web.HTTPException):
        message = f"{error.reason}: {request.method} {format_value(request.path)}."
        status = error.status
    else:
        log.error(f"A request failed: {error!r}", exc_info=error)
        message, status = "The server failed on this request. Its log has the cause.", 500
    return _build_json_response({"error": message}, status)
