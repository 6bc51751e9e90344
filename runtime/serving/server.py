"""The server's lifecycle: it listens, loads and warms up its models, and drains on a signal."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop
from aiohttp import web

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import ModelLoader
from mmedge.runtime.serving.access import AccessMiddleware, is_loopback
from mmedge.runtime.serving.batching import DynamicBatcher
from mmedge.runtime.serving.limits import IDLE_TIMEOUT_SECONDS, ServerLimits
from mmedge.runtime.serving.metrics import ServerMetrics
from mmedge.runtime.serving.routes import Routes
from mmedge.runtime.serving.served_model import ServedModel, assign_model_names

log = logging.getLogger(__name__)

_SHUTDOWN_SIGNALS = signal.SIGINT, signal.SIGTERM
# While a thread parses a large body, a request waits this long each time that it needs the GIL.
_SWITCH_INTERVAL_SECONDS = 0.001


def serve_models(
    model_directories: Sequence[Path],
    load_model: ModelLoader,
    host: str,
    port: int,
    token: str | None,
    limits: ServerLimits,
    decision_threshold: float | None = None,
) -> None:
    """Runs until SIGINT or SIGTERM, then drains. A second signal ends the process immediately."""
    if not (token := token and token.strip()) and not is_loopback(host):
        raise MmedgeError(
            f"{host!r} is open to other machines, so it needs a token. Set MMEDGE_TOKEN to a long "
            "secret, or leave out --host."
        )
    directories = assign_model_names(model_directories)

    def load_served_model(name: str) -> ServedModel:
        return ServedModel(name, load_model(directories[name]), decision_threshold)

    uvloop.run(_run_server(directories.keys(), load_served_model, host, port, token, limits))


async def _run_server(
    model_names: Collection[str],
    load_served_model: Callable[[str], ServedModel],
    host: str,
    port: int,
    token: str | None,
    limits: ServerLimits,
) -> None:
    loop, shutdown = asyncio.get_running_loop(), asyncio.Event()
    access, metrics = AccessMiddleware(token, limits), ServerMetrics()
    routes = Routes(model_names, access, metrics)

    def request_shutdown() -> None:
        shutdown.set()
        for signal_number in _SHUTDOWN_SIGNALS:
            loop.remove_signal_handler(signal_number)
            signal.signal(signal_number, signal.SIG_DFL)

    async with AsyncExitStack() as stack:
        runner = web.AppRunner(
            routes.create_app(),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=IDLE_TIMEOUT_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = await _start_site(runner, host, port)
        stack.push_async_callback(access.drain_requests)  # Also when a later model fails to load.
        stack.push_async_callback(site.stop)
        workers = []  # The event loop cancels them when it ends.
        for signal_number in _SHUTDOWN_SIGNALS:
            loop.add_signal_handler(signal_number, request_shutdown)
        for name in model_names:
            served = await asyncio.to_thread(load_served_model, name)
            if shutdown.is_set():
                break
            batcher = DynamicBatcher(served, limits, metrics.create_batch_recorder(name))
            metrics.track_queue(name, batcher.count_queued_rows)
            worker_count = served.model.pipeline.backend.max_concurrency
            workers += [asyncio.create_task(batcher.run_worker()) for _ in range(worker_count)]
            routes.models[name], routes.batchers[name] = served, batcher
        else:
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            gc.freeze()  # Or each full collection would traverse every loaded object.
            log.info(f"Ready: {', '.join(map(repr, model_names))}.")
        await shutdown.wait()
        log.info("Finishing the requests that were accepted.")


async def _start_site(runner: web.AppRunner, host: str, port: int) -> web.TCPSite:
    site = web.TCPSite(runner, host, port, backlog=socket.SOMAXCONN)
    try:
        await site.start()
    except OSError as error:
        raise MmedgeError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host."
        ) from error
    address, port = runner.addresses[0][:2]
    log.info(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}")
    return site
