import json
import sys

import pytest

from mmedge import MmedgeError
from mmedge.runtime.serving.json_parsing import parse_json
from mmedge.runtime.serving.limits import LARGE_BODY_BYTES, RequestError

PADDING = b" " * LARGE_BODY_BYTES


def test_a_large_body_returns_to_the_interpreter_for_each_number_and_row():
    """That is where another thread, such as the event loop's, can take the GIL."""
    rows, events = [{"x": [i, i / 2]} for i in range(100)], []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        actual = parse_json(json.dumps(rows).encode() + PADDING)
    finally:
        sys.setprofile(None)
    assert actual == rows and events.count("call") >= 300


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_small_and_large_bodies_parse_alike(padding):
    body = '\ufeff [1e400, -0.5, 12345678901234567890123, "\\ud83d\\ude00é"]'.encode()
    assert parse_json(body + padding) == [float("inf"), -0.5, 12345678901234567890123, "😀é"]
    for body in (b"{", b"[" * 1_000_000, b'"\xff"', b"[1] 2", b"9" * 5000):
        with pytest.raises(MmedgeError, match="not JSON"):
            parse_json(body + padding)


def test_too_many_values_are_rejected_before_parsing():
    with pytest.raises(RequestError, match="8,388,608 values"):
        parse_json(b"[" + b"{}," * 2_000_000)
