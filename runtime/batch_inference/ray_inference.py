"""Running a stream's rows on Ray Data, with an actor for each GPU or group of cores."""

import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from mmedge.runtime.backends.devices import parse_device_index
from mmedge.runtime.batch_inference.resume_log import hash_raw_batch
from mmedge.runtime.batch_inference.stream import InferenceStream, OutputBatches
from mmedge.runtime.bundle.directory import MANIFEST_FILE
from mmedge.runtime.bundle.loading import load_bundle
from mmedge.runtime.bundle.manifest import Target
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.outputs import Output, OutputBatch
from mmedge.runtime.system.cpu_limits import get_cpu_count, limit_thread_pools
from mmedge.runtime.system.extras import require_extra
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_parsing import ParseOptions, RowParser
from mmedge.runtime.tables.table_reader import ReadOptions, open_table

log = logging.getLogger(__name__)

LOCAL_ADDRESS = "local"
# For a cluster that we start: it listens on loopback only and sends no usage statistics. It would
# still query the cloud metadata service, so an invalid proxy makes its HTTP requests fail at once.
LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": "http://:0",
    "no_proxy": "localhost,127.0.0.1",
}
_MAX_CORES_PER_ACTOR = 4  # More threads on one batch gain less than another actor.


@dataclass(frozen=True)
class RayJob:
    """The configuration of every actor. Its paths are absolute."""

    bundle_directory: Path
    bundle_checksum: str
    backend: str
    create_output: Callable[[Model], Output]
    data_path: Path
    options: ReadOptions


@dataclass(frozen=True)
class ActorPool:
    actor_count: int
    cores_per_actor: int
    gpus_per_actor: int


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """Yields the connected `ray` module."""
    os.environ |= LOCAL_CLUSTER_ENVIRONMENT if address == LOCAL_ADDRESS else {}
    os.environ.setdefault("RAY_DATA_DISABLE_PROGRESS_BARS", "1")
    with require_extra("ray", "--ray"):
        import ray
        import ray.data
    if address.startswith("ray://"):
        raise MmedgeError("Ray Data has no client. Run this on a node, with --ray HOST:PORT.")
    local_options = {"include_dashboard": False, "num_cpus": get_cpu_count()}
    init_options = local_options if address == LOCAL_ADDRESS else {}
    try:
        if address not in (LOCAL_ADDRESS, "auto"):  # Ray itself would retry for ten minutes.
            url = urlsplit(f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), 10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **init_options)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise MmedgeError(
            f"Cannot reach Ray at {address} ({error}). Expected its head's HOST:PORT, or auto."
        ) from error
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with redirect_stdout(sys.stderr):  # Ray prints to stdout, which may hold the output table.
        try:
            yield ray
        finally:
            ray.shutdown()


def plan_actor_pool(
    nodes: Sequence[dict[str, float]], use_gpu: bool | None, cores: int | None
) -> ActorPool:
    """`nodes` holds each node's resources. If `use_gpu` is None, any GPUs are used."""
    node_sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    on_gpus = any(gpus for _, gpus in node_sizes) if use_gpu is None else use_gpu
    if on_gpus:
        node_sizes = [(cpus, gpus) for cpus, gpus in node_sizes if gpus]
        cores = cores or max(1, min((cpus // gpus for cpus, gpus in node_sizes), default=1))
        actor_count = sum(min(gpus, cpus // cores) for cpus, gpus in node_sizes)
    else:  # The size that leaves the fewest cores idle.
        cores = cores or min(
            range(_MAX_CORES_PER_ACTOR, 0, -1), key=lambda n: sum(c % n for c, _ in node_sizes)
        )
        actor_count = sum(cpus // cores for cpus, _ in node_sizes)
    if not actor_count:
        raise MmedgeError(
            f"No Ray node has {'a GPU and ' * on_gpus}{cores} cores. "
            "Check --device and --ray-cores."
        )
    return ActorPool(actor_count, cores, int(on_gpus))


def should_use_gpu(backend: str, device: str | None, targets: Sequence[Target]) -> bool | None:
    if device:
        if ":" in device:
            raise MmedgeError("Ray gives each actor its GPU. Pass --device cuda, with no number.")
        return parse_device_index(device) is not None
    if backend == "tensorrt" or "cpu" not in targets:
        return True
    return False if backend == "openvino" or "gpu" not in targets else None


def run_on_ray(
    ray: Any, stream: InferenceStream, job: RayJob, use_gpu: bool | None, cores: int | None
) -> OutputBatches:
    """Run the stream's remaining rows. Each result's hash must match the table's next rows."""
    last_failed_row = None
    while stream.cursor.peek(1).row_count:
        pool = plan_actor_pool(
            [node["Resources"] for node in ray.nodes() if node["Alive"]], use_gpu, cores
        )
        log.info(
            f"Running on Ray: {pool.actor_count} actors, each with {pool.cores_per_actor} of its "
            f"cores{' and a GPU' * pool.gpus_per_actor}."
        )
        try:
            for item in _run_dataset(ray, stream, job, pool):
                if isinstance(item, MmedgeError):
                    raise item
                row_hash, output_batch = item
                raw_batch = stream.cursor.peek(len(output_batch.columns[0]))
                if row_hash != hash_raw_batch(raw_batch, stream.output.columns):
                    raise MmedgeError(
                        f"{job.data_path} changed while it was being read. Run it again."
                    )
                stream.cursor.skip(raw_batch.row_count)
                yield raw_batch, output_batch
            reason = "it returned fewer rows than the table has"
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            log.warning(f"Ray failed after row {stream.row_count:,}: {reason}")
        if last_failed_row == stream.row_count:
            raise MmedgeError(f"Ray failed twice after row {stream.row_count:,}: {reason}")
        last_failed_row = stream.row_count


def _run_dataset(ray: Any, stream: InferenceStream, job: RayJob, pool: ActorPool) -> Iterator[Any]:
    """A Ray block is one row that holds a pickled batch, so cells keep their Python types."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1
    columns, driver_node_id = stream.output.columns, ray.get_runtime_context().get_node_id()
    read = partial(_read_blocks, job, columns, stream.row_count, stream.batch_size)

    class BatchDatasource(ray.data.Datasource):  # type: ignore[misc]
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[Any]:
            metadata = ray.data.block.BlockMetadata(
                num_rows=None, size_bytes=None, exec_stats=None, input_files=None
            )
            return [ray.data.ReadTask(read, metadata)]

    inputs = ray.data.read_datasource(
        BatchDatasource(),
        override_num_blocks=1,
        num_cpus=0,
        label_selector={"ray.io/node-id": driver_node_id},
    )
    outputs = inputs.map_batches(
        _Actor,
        fn_constructor_args=(job, stream.parse_options, pool),
        # Two calls at once: one decodes while the other is in the model.
        compute=ray.data.ActorPoolStrategy(
            size=pool.actor_count,
            max_tasks_in_flight_per_actor=2,
            max_concurrent_calls_per_actor=2,
            enable_true_multi_threading=True,
        ),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=pool.cores_per_actor,
        num_gpus=pool.gpus_per_actor,
    )
    for block in outputs.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from _unpack_block(block)


def _pack_block(*items: object) -> pa.Table:
    return pa.table({"pickled": pa.array(map(pickle.dumps, items), pa.large_binary())})


def _unpack_block(block: pa.Table) -> Iterator[Any]:
    return map(pickle.loads, block["pickled"].to_pylist())


def _read_blocks(
    job: RayJob, columns: Sequence[ColumnSpec], row_offset: int, batch_size: int
) -> Iterator[pa.Table]:
    try:
        table = open_table(job.data_path, job.options, columns)
        cursor = table.open_cursor([column.name for column in columns])
        cursor.skip(row_offset)
        yield from map(_pack_block, cursor.iter_batches(batch_size))
    except MmedgeError as error:  # Sent in order, so the rows before it are still written.
        yield _pack_block(error)


class _Actor:
    def __init__(self, job: RayJob, parse_options: ParseOptions, pool: ActorPool) -> None:
        os.environ["MMEDGE_THREADS"] = str(pool.cores_per_actor)
        limit_thread_pools()
        self._load_error = None
        try:
            device = "cuda" if pool.gpus_per_actor else "cpu"
            exists = (job.bundle_directory / MANIFEST_FILE).is_file()
            model = load_bundle(job.bundle_directory, job.backend, device) if exists else None
            if model is None or model.checksum != job.bundle_checksum:
                raise MmedgeError(
                    f"A Ray node lacks {job.bundle_directory}, or has another bundle there. The "
                    "bundle and any media files must have the same path on every node."
                )
            self._model = model
            self._output = job.create_output(self._model)
            self._parser = RowParser(self._output.columns, parse_options)
        except MmedgeError as error:
            self._load_error = error

    def __call__(self, block: pa.Table) -> pa.Table:
        return _pack_block(*map(self._run_batch, _unpack_block(block)))

    def _run_batch(self, raw_batch: Any) -> tuple[str, OutputBatch] | MmedgeError:
        if isinstance(raw_batch, MmedgeError):
            return raw_batch
        if self._load_error:
            return self._load_error
        try:
            batch = self._parser.parse(raw_batch)
            output_batch = self._model.pipeline.compute_output(batch, self._output)
            return hash_raw_batch(raw_batch, self._output.columns), output_batch
        except MmedgeError as error:
            return error
