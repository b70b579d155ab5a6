"""The limits on the server's memory and time, and the errors for requests that exceed them."""

# Per request. Exceeding a maximum gives status 413.
MAX_BODY_BYTES = 16 << 20  # before and after decompression
MAX_ROWS = 100_000
MAX_BRACKETS = 1_000_000  # `[` and `{`: a parsed empty list takes 20 times the memory of its text
MAX_SCORES = 2_000_000  # rows times outputs
MAX_VALUES = 2_000_000  # records times fields
MAX_REASONS = 500_000  # records times reasons
MAX_VALUE_CHARACTERS = 1_000_000  # in one value
MAX_MULTI_VALUED_CHARACTERS = 4_000_000  # in all values of the set and free-text fields
SMALL_BODY_BYTES = 16 << 10  # a larger body goes to a worker, because parsing JSON holds the GIL

# Over all concurrent requests. Exceeding these gives status 503.
MAX_BUFFERED_BODY_BYTES = 128 << 20
MAX_BUFFERED_REPLY_BYTES = 192 << 20  # includes the bodies; higher, so that no result is discarded
QUEUE_TIMEOUT_SECONDS = 30  # for a free worker

# Per connection.
MAX_CONNECTIONS = 4000
MAX_HEADERS, MAX_HEADER_BYTES = 200, 64 << 10
STALL_TIMEOUT_SECONDS = 30  # for a client that stops sending its request or reading its reply
MIN_BYTES_PER_SECOND = 10_000  # a request that arrives more slowly counts as stalled
IDLE_TIMEOUT_SECONDS = 75  # above a proxy's usual 60, so that the proxy closes first


class HTTPError(Exception):
    """Ends a request with an error reply of this `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_count(limit: int, count: int, unit: str) -> None:
    """Raise status 413 if `count` exceeds `limit`."""
    if count > limit:
        message = f"the request is over the limit of {limit:,} {unit}; send less at once"
        raise HTTPError(413, message)


def check_body_size(size: int) -> None:
    """Raise status 413 if `size` exceeds MAX_BODY_BYTES."""
    if size > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES >> 20} MiB"
        raise HTTPError(413, f"the request body is over the limit of {limit}; send less at once")


def make_overload_error() -> HTTPError:
    """Return the error for a large request that finds no free memory or worker."""
    return HTTPError(503, "the server is busy with other large requests; send this one again")
