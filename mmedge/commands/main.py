"""The `mmedge` command."""

import errno
import warnings
from typing import Any

import click

from mmedge.commands.demo import demo
from mmedge.commands.embed import embed
from mmedge.commands.evaluate import evaluate
from mmedge.commands.export import export
from mmedge.commands.info import info
from mmedge.commands.predict import predict
from mmedge.commands.profile import profile
from mmedge.commands.search import search
from mmedge.commands.serve import serve
from mmedge.commands.train import train
from mmedge.runtime.errors import MmedgeError, UsageError


class _ErrorHandlingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (MmedgeError, OSError) as error:
            from mmedge.runtime.system.console import escape_lines

            if getattr(error, "errno", None) == errno.EPIPE:  # click exits silently, for `| head`.
                raise
            exception = click.UsageError if isinstance(error, UsageError) else click.ClickException
            raise exception(escape_lines(str(error))) from error


@click.group(
    cls=_ErrorHandlingGroup,
    commands=[train, evaluate, export, predict, embed, search, serve, profile, info, demo],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="mmedge")
def main() -> None:
    """From a table of text, images, audio and numbers to a verified, fast model.

    Exit status: 0 success, 1 failure, 2 usage error, 3 completed with row errors.
    """
    from mmedge.runtime.system.console import enable_console_logging
    from mmedge.runtime.system.cpu_limits import limit_thread_pools

    limit_thread_pools()
    enable_console_logging()
    # Pillow warns of malformed metadata, which is skipped, and at half of its pixel limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
