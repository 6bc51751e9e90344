"""The interface between the pipeline and a backend."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.preprocessing.buckets import BucketLimit

# Takes a stage's name, and returns a context manager that encloses one run of that stage.
type StageHook = Callable[[str], AbstractContextManager[object]]


class Session(Protocol):
    """One call's work. It may run asynchronously, and its results are valid until it exits."""

    def encode(
        self,
        stages: Sequence[str],
        buckets: Sequence[Arrays],
        cached_vectors: Sequence[Array] = (),
        will_fetch: bool = False,
    ) -> Any:
        """Runs `stages` on each bucket, concatenates the vectors, and appends the cached ones.

        The result is a valid input to `run`, and with `will_fetch` also to `fetch`.
        """

    def run(self, stage: str, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns outputs for `fetch`. The last input is a host array with their row count."""

    def fetch(self, result: Any) -> Array:
        """Returns `result` as a host array. It may already be one."""

    def synchronize(self) -> None:
        """Blocks until all submitted work is complete."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def bucket_limit(self) -> BucketLimit: ...

    @property
    def max_concurrency(self) -> int:
        """The number of concurrent sessions that saturates the device."""

    def open_session(self, stage_hook: StageHook | None = None) -> AbstractContextManager[Session]:
        """With `stage_hook`, each run of a stage completes inside `stage_hook(stage)`."""
