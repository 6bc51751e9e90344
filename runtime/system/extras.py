"""Errors for a missing extra, with a command that installs it into this environment.

`importlib.metadata` is imported lazily, since the command line imports this module at startup.
"""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.garbage_collection import pause_garbage_collection


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Wraps imports whose libraries are installed by the package's `extra`."""
    try:
        with pause_garbage_collection():  # Importing PyTorch creates many objects and no garbage.
            yield
    except ModuleNotFoundError as error:
        raise MmedgeError(
            f"{feature} needs {error.name}, which is not installed. "
            f"Run: {format_install_command(extra)}"
        ) from error


def format_install_command(extra: str) -> str:
    """It works in any directory, and never adds a second ONNX Runtime, which breaks the first."""
    from importlib.metadata import distributions, requires

    has_gpu_build = any(distributions(name="onnxruntime-gpu"))
    if extra == "openvino" and has_gpu_build:  # That extra includes `cpu`.
        specifiers = (line.partition(";")[0] for line in requires("mmedge") or ())
        requirements = [specifier for specifier in specifiers if specifier.startswith("openvino")]
    elif extra in ("cpu", "openvino") or has_gpu_build or any(distributions(name="onnxruntime")):
        requirements = [f"mmedge[{extra}]"]
    else:
        requirements = [f"mmedge[cpu,{extra}]"]
    python = shlex.quote(sys.executable)
    installer = (
        f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    )
    return " ".join([installer, *(f'"{requirement}"' for requirement in requirements)])


def format_fresh_install_command(extra: str) -> str:
    """For a new environment, from the clone, wheel or URL that this installation came from."""
    from importlib.metadata import distributions

    records = (package.read_text("direct_url.json") for package in distributions(name="mmedge"))
    origin = json.loads(next(filter(None, records), "{}"))  # Specified by PEP 610.
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("file:") and not Path(unquote(urlsplit(url).path)).exists():
        url = ""
    return f'pip install "mmedge[{extra}]{url and f" @ {url}"}"'
