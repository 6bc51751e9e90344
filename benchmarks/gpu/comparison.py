"""One method compared with its peers: from host arrays to host outputs, and from JPEG files."""

import traceback
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch

import mmedge
from benchmarks.baselines.runtimes import gpu_peers
from benchmarks.gpu.models import parse_batches, replay_plan, train_checkpoint
from benchmarks.support.timing import measure_latencies, measure_throughputs
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.system.cpu_limits import get_cpu_count
from mmedge.runtime.system.threads import prefetch_items
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.stage import to_tensors
from mmedge.train.tracing.exporter import FUSED_OPSET, PLAIN_OPSET

PAPER = "paper stack"
PEER_OPSETS = {"tensorrt": [PLAIN_OPSET], "onnxruntime": [PLAIN_OPSET, FUSED_OPSET]}


class _CachingPreprocessor:
    """Excludes the preprocessing of later passes from the timing, like that of the first."""

    def __init__(self, preprocessor, column_names):
        self.preprocessor, self.column_names, self.cache = preprocessor, column_names, {}

    def prepare_inputs(self, row_batch, limit):
        key = tuple(tuple(row_batch.columns[name]) for name in self.column_names)
        if key not in self.cache:
            self.cache[key] = self.preprocessor.prepare_inputs(row_batch, limit)
        return self.cache[key]


def build_array_runner(model):
    pipeline = model.pipeline
    preprocessors = {
        name: _CachingPreprocessor(preprocessor, pipeline.branches[name].recipe.input_columns)
        for name, preprocessor in pipeline.preprocessors.items()
    }
    cached = Pipeline(model.spec, model.directory, pipeline.backend, preprocessors)
    return lambda item: cached.run(*item).outputs


def flatten_inputs(pipeline, row_batch):
    """A batch's arrays in the peers' input format."""
    arrays = {}
    for name, preprocessor in pipeline.preprocessors.items():
        prepared = preprocessor.prepare_inputs(row_batch, SINGLE_BUCKET)
        (bucket,) = prepared.buckets
        arrays |= {f"{name}_{port}": a for port, a in (bucket | {"index": prepared.index}).items()}
    return arrays


def pad_to_shapes(shapes, arrays):
    """In place."""
    for name, shape in shapes.items():
        if any(differences := shape - arrays[name].shape):
            arrays[name] = np.pad(arrays[name], [(0, padding) for padding in differences])
    return arrays


Batches = namedtuple("Batches", "rows row_batches arrays shapes")


def make_batches(model, rows, batch_size):
    """The same batches as rows, as parsed batches, and as the peers' arrays of one shape."""
    rows = rows[: 128 * batch_size]
    row_batches = parse_batches(model.spec, rows, batch_size)
    unpadded = [flatten_inputs(model.pipeline, row_batch) for row_batch in row_batches]
    shapes = {name: np.max([arrays[name].shape for arrays in unpadded], 0) for name in unpadded[0]}
    return Batches(
        rows, row_batches, [pad_to_shapes(shapes, arrays) for arrays in unpadded], shapes
    )


def export_bundle(checkpoint, rows, device_type):
    target = "cpu" if device_type == "cpu" else "gpu"
    options = {"data": rows, "target": target, "device": "cpu", "verify_rows": 8}
    return mmedge.export_bundle(checkpoint, checkpoint.with_suffix(".bundle"), **options)


class MethodComparison:
    """`failed` maps the contenders that could not be created to their tracebacks."""

    def __init__(self, method, rows, work_directory, size, device, backends):
        (training, self.rows), self.size = rows, size
        self.device, self.backends, self.failed = device, backends, {}
        path = train_checkpoint(method, training, work_directory, size, str(device))
        checkpoint = open_checkpoint(path)
        self.exact = open_checkpoint(path).create_model(device, "fp16")
        self.batches = {
            batch_size: make_batches(self.exact, self.rows, batch_size)
            for batch_size in size.batches
        }
        # Exports overlap compilation, and all of them end before anything is timed.
        with ProcessPoolExecutor(max(1, get_cpu_count() // 3), get_context("spawn")) as pool:
            bundle = pool.submit(export_bundle, path, training, device.type) if backends else None
            self.peer_graphs = {
                (batch_size, opset): pool.submit(
                    gpu_peers.save_graph, path, batches.arrays[0], opset
                )
                for batch_size, batches in self.batches.items()
                for opset in sorted({opset for name in backends for opset in PEER_OPSETS[name]})
            }
            with torch.no_grad():
                self.paper = gpu_peers.build_paper_stack(checkpoint, device)
                self.compiled = gpu_peers.compile_stages(
                    gpu_peers.MonolithicModel(checkpoint, torch.float16), device
                )
                for batches in self.batches.values():
                    inputs = to_tensors(batches.arrays[0], device)
                    self._try_create("torch.compile", partial(self.compiled.run, inputs))
                plan, self.pass_shares = replay_plan(checkpoint, self.rows, device, "fp16")
        self.mmedge_models = {
            "mmedge on torch, fp16": self.exact,
            "mmedge on torch, fp16, replayed plan": plan,
        }
        for backend in backends:
            self._try_create(
                f"mmedge bundle on {backend}", partial(self._add_bundle, bundle, backend)
            )

    def _try_create(self, name, create):
        try:
            return create()
        except Exception:  # One backend's failure does not stop the other contenders.
            self.failed[name] = traceback.format_exc()
            return None

    def _add_bundle(self, export, backend):
        manifest = read_manifest(export.result()).select_graphs(backend)
        name = f"mmedge bundle on {backend}, {manifest.get_precision(manifest.list_targets()[0])}"
        self.mmedge_models[name] = mmedge.load(export.result(), backend, str(self.device))

    def _create_peers(self, batch_size):
        example = self.batches[batch_size].arrays[0]

        def load_exported(load, opset):
            path = self.peer_graphs[batch_size, opset].result()
            return load(path, example, len(self.exact.spec.label.classes), self.device)

        capture = partial(gpu_peers.capture_whole_model, self.compiled, example, self.device)
        factories = {
            "hand-built on torch.compile": partial(capture, has_branch_streams=False),
            "hand-built on torch.compile, a stream for each branch": partial(
                capture, has_branch_streams=True
            ),
        }
        if "tensorrt" in self.backends:
            factories["hand-built on tensorrt"] = partial(
                load_exported, gpu_peers.load_in_tensorrt, PLAIN_OPSET
            )
        for opset in PEER_OPSETS["onnxruntime"] if "onnxruntime" in self.backends else ():
            name = f"hand-built on onnxruntime, opset {opset}"
            factories[name] = partial(load_exported, gpu_peers.load_in_onnxruntime, opset)
        created = {name: self._try_create(name, create) for name, create in factories.items()}
        return {PAPER: self.paper} | {
            name: contender for name, contender in created.items() if contender
        }

    def measure(self, batch_size):
        """The metrics at one batch size. Above 1, they include those from JPEG files."""
        rows, row_batches, arrays, shapes = self.batches[batch_size]
        peer_contenders = self._create_peers(batch_size)
        contenders = {
            name: build_array_runner(model) for name, model in self.mmedge_models.items()
        } | peer_contenders
        batches = dict.fromkeys(peer_contenders, arrays)
        for name, model in self.mmedge_models.items():
            batches[name] = [
                (row_batch, model.pipeline.prepare(row_batch)) for row_batch in row_batches
            ]
        outputs = {
            name: np.vstack([*map(contender, batches[name])])
            for name, contender in contenders.items()
        }
        metrics = measure_latencies(contenders, batches, self.size.seconds)
        for name in (
            name for name in contenders if "plan" not in name
        ):  # Its pruned encoders are untrained.
            differences = np.abs(outputs[name] - outputs[PAPER]).max(axis=1)
            metrics[name]["median_error_vs_paper_stack"] = float(np.median(differences))
        results = {"from host arrays": self._add_ratios(metrics, lambda entry: 1 / entry["ms"])}
        if batch_size > 1:
            metrics = self._measure_from_files(peer_contenders, rows, batch_size, shapes)
            results["from JPEG files"] = self._add_ratios(
                metrics, lambda entry: entry["rows_per_s"]
            )
        return results

    def _measure_from_files(self, peer_contenders, rows, batch_size, shapes):
        """The peers also decode in threads, while the previous batch is on the device."""
        pipeline = self.exact.pipeline

        def run_peer(contender, rows):
            row_batches = iter_parsed_batches(TableReader(rows), pipeline.spec.columns, batch_size)
            batches = (
                pad_to_shapes(shapes, flatten_inputs(pipeline, row_batch))
                for _, row_batch in row_batches
            )
            return [*map(contender, prefetch_items(batches))]

        contenders = {
            name: partial(m.predict, batch_size=batch_size)
            for name, m in self.mmedge_models.items()
        }
        return measure_throughputs(
            contenders | {name: partial(run_peer, s) for name, s in peer_contenders.items()}, rows
        )

    def _add_ratios(self, metrics, get_speed):
        speed = {name: get_speed(entry) for name, entry in metrics.items()}
        fastest_peer = max(
            (n for n in metrics if n.startswith("hand-built")), key=speed.get, default=None
        )
        ratios = {
            name: {
                peer: speed[name] / speed[peer]
                for peer in metrics
                if peer not in self.mmedge_models
            }
            for name in self.mmedge_models
        }
        return {"sides": metrics, "fastest_hand_built": fastest_peer, "ratios": ratios}
