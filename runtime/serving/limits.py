"""The limits on a request, and the error that rejects one."""

from dataclasses import dataclass

from mmedge.runtime.errors import MmedgeError

MAX_REQUEST_ROWS = 4096
MAX_CELLS = 1 << 22  # Of a request, and of its response.
MAX_JSON_VALUES = 1 << 23  # An array or an object counts as four.
MAX_PIXELS = 1 << 30  # Of all images in a request.
BODY_TIMEOUT_SECONDS = 60
IDLE_TIMEOUT_SECONDS = 30  # For the next request's headers, or for the client to read a response.
LARGE_BODY_BYTES = 1 << 20
MAX_BUFFERED_BODIES = 8  # The limit on all buffered bodies, in multiples of `max_request_bytes`.


@dataclass(frozen=True)
class ServerLimits:
    max_batch_size: int
    max_queued_rows: int  # For each model.
    max_request_bytes: int


class RequestError(MmedgeError):
    """Carries an HTTP status. Any other MmedgeError about a request has the status 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_table_size(row_count: int, column_count: int) -> None:
    if row_count > MAX_REQUEST_ROWS or row_count * column_count > MAX_CELLS:
        raise RequestError(
            413,
            f"The request or its response has {row_count:,} rows of {column_count:,} columns. The "
            f"limits are {MAX_REQUEST_ROWS:,} rows and {MAX_CELLS:,} cells. Split the request.",
        )
