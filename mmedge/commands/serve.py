from functools import partial
from pathlib import Path

import click

from mmedge.commands import options
from mmedge.commands.options import COUNT, PATH
from mmedge.runtime.system.extras import require_extra


@click.command()
@click.argument("bundles", type=PATH, nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", help="A non-loopback address needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects a free port.")
@click.option(
    "--token", envvar="MMEDGE_TOKEN", show_envvar=True, help="The bearer token to require."
)
@click.option("--batch-size", type=COUNT, default=256, help="The maximum rows per batch.")
@click.option("--max-queue", type=COUNT, default=1024, help="The maximum queued rows per model.")
@click.option("--max-request-mb", type=COUNT, default=64)
@options.decision_threshold
@options.backend
@options.device
def serve(
    bundles: tuple[Path, ...],
    host: str,
    port: int,
    token: str | None,
    batch_size: int,
    max_queue: int,
    max_request_mb: int,
    decision_threshold: float | None,
    backend: str,
    device: str | None,
) -> None:
    """Serve over HTTP: the Open Inference Protocol v2, and plain JSON rows."""
    from mmedge.loading import load
    from mmedge.runtime.serving.limits import ServerLimits

    with require_extra("serve", "Serving"):
        from mmedge.runtime.serving import server
    limits = ServerLimits(batch_size, max_queue, max_request_mb << 20)
    load_model = partial(load, backend=backend, device=device)
    server.serve_models(bundles, load_model, host, port, token, limits, decision_threshold)
