"""Authentication and admission control: who may send requests, and how much is buffered."""

import asyncio
import hmac
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.serving.limits import (
    BODY_TIMEOUT_SECONDS,
    LARGE_BODY_BYTES,
    MAX_BUFFERED_BODIES,
    RequestError,
    ServerLimits,
)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(URL(url).host or "")
    except ValueError:
        return False


class AccessMiddleware:
    def __init__(self, token: str | None, limits: ServerLimits) -> None:
        self._token, self._max_request_bytes = token and token.encode(), limits.max_request_bytes
        self._bytes_by_request: dict[int, int] = {}  # By the id() of each admitted request.
        self._buffered_bytes = 0
        self._drained = asyncio.Event()
        self.is_closing = False

    def authenticate_request(self, request: web.Request) -> None:
        if self._token:
            scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
            token = credentials.strip().encode(errors="surrogateescape")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token, self._token):
                raise RequestError(401, "Expected the header `Authorization: Bearer TOKEN`.")
            return
        # A web page can reach loopback through its visitor's browser, but these headers reveal it.
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        for url in (f"http://{host}", *filter(None, [origin])):
            if not _is_loopback_url(url):
                raise RequestError(
                    403, f"Without a token, only localhost is served, not {format_value(url)}."
                )

    @contextmanager
    def admit_request(self, request: web.Request) -> Iterator[None]:
        if self.is_closing:
            raise RequestError(503, "The server is shutting down.")
        self._check_body_size(request.content_length or 0)
        self._bytes_by_request[id(request)] = 0
        try:
            yield
        finally:
            self._buffered_bytes -= self._bytes_by_request.pop(id(request))
            if self.is_closing and not self._bytes_by_request:
                self._drained.set()

    async def read_body(self, request: web.Request) -> bytes:
        """The decompressed body. It counts as buffered until `admit_request` exits."""
        try:
            if request.content.is_eof():  # The typical small request, which needs no timer.
                return await self._read_chunks(request)
            return await asyncio.wait_for(self._read_chunks(request), BODY_TIMEOUT_SECONDS)
        except TimeoutError:
            raise RequestError(
                408, f"The body was not received within {BODY_TIMEOUT_SECONDS} seconds."
            ) from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise MmedgeError(f"The body cannot be read: {' '.join(str(error).split())}") from None

    async def _read_chunks(self, request: web.Request) -> bytes:
        chunks = []
        while chunk := await request.content.readany():
            chunks.append(chunk)
            self._bytes_by_request[id(request)] += len(chunk)
            self._buffered_bytes += len(chunk)
            self._check_body_size(byte_count := self._bytes_by_request[id(request)])
            # Small bodies have a reserve, so that large ones cannot lock them out.
            max_body_count = MAX_BUFFERED_BODIES + (byte_count <= LARGE_BODY_BYTES)
            if self._buffered_bytes > max_body_count * self._max_request_bytes:
                raise RequestError(429, "Too many large requests are queued. Try again soon.")
        return b"".join(chunks)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_request_bytes:
            raise RequestError(
                413,
                f"The request is over the limit of {self._max_request_bytes >> 20} MB "
                "(--max-request-mb). Split the request.",
            )

    async def drain_requests(self) -> None:
        """Reject new requests, and wait until the admitted ones finish."""
        self.is_closing = True
        if self._bytes_by_request:
            await self._drained.wait()
