"""The files of an ONNX graph: the graph itself, and the external weights that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmedge.runtime.errors import MmedgeError


def list_weight_paths(graph_path: Path, graph: bytes) -> list[Path]:
    """`graph` is the content of `graph_path`, in which a file's name is a plain string."""
    names = (path.name for path in graph_path.parent.glob("*.data"))
    return [graph_path.parent / name for name in names if name.encode(errors="replace") in graph]


@contextmanager
def verify_graph_files(graph_path: Path) -> Iterator[None]:
    """For a library that opens the files itself, and copies their content inside the block.

    Each file is read here first, which verifies a `VerifiedPath`, and must then stay unmodified.
    """
    states = {graph_path: _get_file_state(graph_path)}
    for path in list_weight_paths(graph_path, graph_path.read_bytes()):
        states[path] = _get_file_state(path)
        path.read_bytes()
    try:
        yield
    finally:
        for path, state in states.items():
            if _get_file_state(path) != state:
                raise MmedgeError(
                    f"{path} was modified while it was being loaded. Load it again when the copy "
                    "is complete."
                )


def _get_file_state(path: Path) -> tuple[int, int, int] | None:
    """Every write updates the ctime, which a program cannot set."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns
