"""Makes a loaded model usable after `fork`, which copies memory and locks but no other thread."""

import ctypes
import os
import threading
import time
from weakref import WeakSet

_POLL_SECONDS = 0.001

_thread_owners = WeakSet[object]()


def retain_after_fork(owner: object) -> None:
    """A forked child never destroys `owner`, whose destructor would join the parent's threads."""
    _thread_owners.add(owner)


class _ForkBarrier:
    """`fork` waits until no other thread is inside, so that the child inherits no held lock."""

    def __init__(self) -> None:
        self._entry_lock = threading.Lock()
        self._thread_ids: list[int] = []

    def __enter__(self) -> None:
        with self._entry_lock:
            self._thread_ids.append(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._thread_ids.remove(threading.get_ident())

    def close(self) -> None:
        self._entry_lock.acquire()
        while set(self._thread_ids) - {threading.get_ident()}:
            time.sleep(_POLL_SECONDS)

    def open(self) -> None:
        self._entry_lock.release()


fork_barrier = _ForkBarrier()  # It is not reentrant.


def _initialize_child() -> None:
    fork_barrier.open()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for owner in _thread_owners:
        # A reference from a module would be released when the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_barrier.close,
        after_in_parent=fork_barrier.open,
        after_in_child=_initialize_child,
    )
