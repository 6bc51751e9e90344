"""Parses a request's JSON within a memory limit, and without holding the GIL for long."""

import codecs
import json
from typing import Any

from pydantic_core import from_json

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.serving.limits import LARGE_BODY_BYTES, MAX_JSON_VALUES, RequestError

# A native parser holds the GIL until it returns. Each call of these Python functions lets the
# interpreter switch to the event loop's thread.
_PREEMPTIBLE_DECODER = json.JSONDecoder(
    object_hook=lambda fields: fields,
    parse_float=lambda text: float(text),
    parse_int=lambda text: int(text),
)


def parse_json(body: bytes) -> Any:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        if len(body) <= LARGE_BODY_BYTES:
            return from_json(body)
        _check_value_count(body)
        return _PREEMPTIBLE_DECODER.decode(body.decode())
    except (ValueError, RecursionError) as error:
        raise MmedgeError(f"The body is not JSON: {error}.") from None


def _check_value_count(body: bytes) -> None:
    """A parsed value takes many times the memory of its text."""
    if body.count(b",") + 4 * (body.count(b"[") + body.count(b"{")) > MAX_JSON_VALUES:
        raise RequestError(
            413, f"The JSON is over the limit of {MAX_JSON_VALUES:,} values. Split the request."
        )
