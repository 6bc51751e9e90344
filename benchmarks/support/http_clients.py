"""Low-overhead, closed-loop HTTP clients."""

import asyncio
import json
import time
from itertools import cycle

import uvloop


def encode_requests(path, bodies):
    header = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    encoded = (json.dumps(body).encode() for body in bodies)
    return cycle(
        [f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body for body in encoded]
    )


def run_load_test(port, encoded_requests, client_count, seconds):
    """Requests per second, and each one's latency."""
    latencies = []

    async def run_client(deadline):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start_time := time.perf_counter()) < deadline and (
            request := next(encoded_requests, None)
        ):
            writer.write(request)
            header = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(
                int(header.split(b"content-length:")[1].split(b"\r")[0])
            )
            assert header.startswith(b"http/1.1 200"), body
            latencies.append(time.perf_counter() - start_time)
        writer.close()

    async def run_clients():
        start_time = time.perf_counter()
        await asyncio.gather(*(run_client(start_time + seconds) for _ in range(client_count)))
        return len(latencies) / (time.perf_counter() - start_time)

    return uvloop.run(run_clients()), latencies
