"""A backend whose stages are synchronous functions of host arrays."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.bucket_limits import HOST_BUCKET_LIMIT
from mmedge.runtime.backends.protocols import Session, StageHook
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.buckets import BucketLimit
from mmedge.runtime.system.forking import fork_barrier
from mmedge.runtime.system.threads import get_worker_count, parallel_map

type StageFunction = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class HostBackend:
    name: str
    device: str
    stages: Mapping[str, StageFunction]
    bucket_limit: BucketLimit = HOST_BUCKET_LIMIT
    # Variants of stages that use only one worker's share of the cores. With enough buckets, running
    # them in parallel avoids synchronization between cores.
    parallel_stages: Mapping[str, StageFunction] = field(default_factory=dict)
    max_concurrency: int = 1
    process_id: int = field(default_factory=os.getpid)

    def open_session(self, stage_hook: StageHook | None = None) -> AbstractContextManager[Session]:
        return nullcontext(self._attach_hook(stage_hook) if stage_hook else self)

    def encode(
        self,
        stages: Sequence[str],
        buckets: Sequence[Arrays],
        cached_vectors: Sequence[Array] = (),
        will_fetch: bool = False,
    ) -> Array:
        is_parallel = (
            len(buckets) > 1
            and stages[0] in self.parallel_stages
            and len(buckets) >= 2 * get_worker_count() > 2
            and self.process_id == os.getpid()  # A forked child lacks their threads.
        )
        functions = {**self.stages, **self.parallel_stages} if is_parallel else self.stages

        def run_stages(arrays: Arrays) -> Array:
            for stage in stages:
                arrays = self._call_stage(stage, functions[stage], arrays)
            return arrays["vector"]

        vectors = parallel_map(run_stages, buckets) if is_parallel else [*map(run_stages, buckets)]
        return (
            np.vstack([*vectors, *cached_vectors])
            if len(vectors) > 1 or cached_vectors
            else vectors[0]
        )

    def run(self, stage: str, inputs: Mapping[str, Any]) -> Arrays:
        return self._call_stage(stage, self.stages[stage], dict(inputs))

    def fetch(self, result: Array) -> Array:
        return result

    def synchronize(self) -> None:
        pass

    def _call_stage(self, name: str, function: StageFunction, inputs: Arrays) -> Arrays:
        try:
            with fork_barrier:
                return function(inputs)
        except MmedgeError:
            raise
        except Exception as error:  # The libraries' exceptions share no base class.
            raise MmedgeError(f"{self.name} failed in {name} on {self.device}: {error}") from error

    def _attach_hook(self, stage_hook: StageHook) -> "HostBackend":
        def run_stage(name: str, stage: StageFunction, inputs: Arrays) -> Arrays:
            with stage_hook(name):
                return stage(inputs)

        stages, parallel_stages = (
            {name: partial(run_stage, name, stage) for name, stage in functions.items()}
            for functions in (self.stages, self.parallel_stages)
        )
        return replace(self, stages=stages, parallel_stages=parallel_stages)
