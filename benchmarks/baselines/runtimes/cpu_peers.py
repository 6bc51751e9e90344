"""What a skilled user builds by hand from the same checkpoint, in ONNX Runtime and OpenVINO.

The peers start from mmedge's exact graphs: the adapters are merged, the last layer is restricted
to the node rows, and the graph step is in batched operators. They run in mmedge's pipeline, which
sorts by length and overlaps preprocessing with the model. Only the encoders differ.
"""

import os
import queue
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}

import nncf
import numpy as np
import onnx_ir as ir
import onnxruntime
import openvino
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import mmedge
from benchmarks.support.public_data import get_budget_metric
from mmedge.export.budget.branch_outputs import compute_branch_outputs, prepare_buckets
from mmedge.export.bundle.examples import select_stable_calls
from mmedge.export.graph.tracing import StageTrace
from mmedge.runtime.backends.bucket_limits import HOST_BUCKET_LIMIT
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.preprocessing.buckets import BucketLimit
from mmedge.runtime.system.cpu_limits import get_cpu_count
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.stage import CPU
from mmedge.train.tracing.exporter import FUSED_OPSET, PLAIN_OPSET

CORE = openvino.Core()
BUCKET_TOKENS = (512, 1024, 4096)


def load_in_onnxruntime(path, per_core):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1 if per_core else get_cpu_count(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def load_in_openvino(path, per_core):
    """OpenVINO selects BF16 if the CPU supports it."""
    hint = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": get_cpu_count()}
    return _create_request_pool(CORE.compile_model(path, "CPU", hint if per_core else {}))


def _create_request_pool(compiled):
    idle_requests = queue.LifoQueue()
    for _ in range(get_cpu_count()):
        idle_requests.put(compiled.create_infer_request())

    def run(inputs):
        request = idle_requests.get()
        request.start_async(inputs, share_inputs=True)
        request.wait()
        outputs = {port.any_name: array for port, array in request.results.items()}
        idle_requests.put(request)
        return outputs

    return run


@dataclass
class Peer:
    load_stage: object
    graph_variants: list  # Each maps the encoders' stage names to graph files.

    def tune(self, exact, rows):
        """The fastest of its graphs, bucket sizes and threading modes, on `rows`."""
        trials = []
        for graphs in self.graph_variants:
            shared_stages, per_core_stages = (
                {name: self.load_stage(path, is_per_core) for name, path in graphs.items()}
                for is_per_core in (False, True)
            )
            exact_backend = exact.pipeline.backend
            for tokens, worker_stages in product(BUCKET_TOKENS, ({}, per_core_stages)):
                bucket = replace(HOST_BUCKET_LIMIT, max_tokens=tokens)
                backend = replace(
                    exact_backend,
                    stages=exact_backend.stages | shared_stages,
                    parallel_stages=worker_stages,
                    bucket_limit=bucket,
                )
                model = mmedge.Model(
                    exact.directory, Pipeline(exact.spec, exact.directory, backend)
                )
                if tokens == BUCKET_TOKENS[0]:
                    model.predict(rows[: len(rows) // 2])
                start_time = time.perf_counter()
                model.predict(rows, batch_size=1024)
                trials.append((time.perf_counter() - start_time, model))
        return min(trials, key=lambda trial: trial[0])[1]


def build_peers(checkpoint_directory, exact, training, validation, output_directory):
    output_directory.mkdir(exist_ok=True)
    kinds = ("fused", "plain", "optimized", "fused8", "optimized8", "nncf", "controlled")
    encoders = [branch for branch in exact.spec.branches if branch.has_encoder]
    files = {
        kind: {
            name: output_directory / f"{name}.{kind}.{'xml' if kind in kinds[-2:] else 'onnx'}"
            for name in exact.spec.list_encoder_stages()
        }
        for kind in kinds
    }
    for branch in encoders:
        paths = {kind: files[kind][branch.stages[0]] for kind in kinds}
        if not paths["optimized8"].exists():
            _export_for_onnxruntime(checkpoint_directory, branch.stages[0], paths)
        if not paths["controlled"].exists():
            _export_for_openvino(exact, branch, training, validation, paths)
    return {
        "ONNX Runtime FP32": Peer(load_in_onnxruntime, [files["fused"], files["optimized"]]),
        "ONNX Runtime INT8": Peer(load_in_onnxruntime, [files["fused8"], files["optimized8"]]),
        "OpenVINO BF16": Peer(load_in_openvino, [files["plain"], files["fused"]]),
        "OpenVINO INT8": Peer(load_in_openvino, [files["nncf"]]),
        "OpenVINO INT8, accuracy control": Peer(load_in_openvino, [files["controlled"]]),
    }


def _export_for_onnxruntime(checkpoint_directory, name, paths):
    checkpoint = open_checkpoint(checkpoint_directory)
    stage = checkpoint.stages[name]
    trace = StageTrace(
        name, stage, select_stable_calls(checkpoint.create_model(CPU), {name: stage})[name].inputs
    )
    ir.save(trace.build_model(FUSED_OPSET), paths["fused"])
    ir.save(trace.build_model(PLAIN_OPSET), paths["plain"])
    family = "bert" if "tokens" in stage.inputs else "vit"
    sizes = stage.encoder.layers.blocks[0].heads, stage.encoder.output_dim
    optimize_model(str(paths["plain"]), family, *sizes, opt_level=0).save_model_to_file(
        str(paths["optimized"])
    )
    for kind in ("fused", "optimized"):
        quantize_dynamic(
            paths[kind],
            paths[f"{kind}8"],
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            weight_type=QuantType.QInt8,
            extra_options={"DefaultTensorType": int(ir.DataType.FLOAT)},
        )


def _export_for_openvino(exact, branch, training, validation, paths):
    """NNCF with SmoothQuant, its default for transformers, on 300 rows as its docs advise."""
    bucket_limit = BucketLimit(max_rows=8, max_tokens=1024, pad_multiple=8)
    calibration = prepare_buckets(branch, exact.directory, training.take_first(300), bucket_limit)
    settings = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(calibration)}
    read_model = partial(CORE.read_model, paths["plain"])
    plain = nncf.quantize(read_model(), nncf.Dataset(calibration), **settings)
    openvino.save_model(plain, paths["nncf"], compress_to_fp16=False)

    # Accuracy on the validation rows, with the other branches in FP32.
    backend, label = exact.pipeline.backend, exact.spec.label
    inputs = {}
    for other_branch in exact.spec.branches:
        encoded = compute_branch_outputs(
            other_branch, exact.directory, replace(backend, bucket_limit=bucket_limit), validation
        )
        inputs |= {
            f"{other_branch.name}_vectors": encoded.vectors,
            f"{other_branch.name}_index": encoded.index,
        }
    buckets = prepare_buckets(branch, exact.directory, validation, bucket_limit)
    ends = np.cumsum([len(next(iter(bucket.values()))) for bucket in buckets])

    def validate(compiled, items):
        run = _create_request_pool(compiled)
        vectors = inputs[f"{branch.name}_vectors"].copy()
        outputs = []
        for bucket, end in items:
            bucket_vectors = backend.run(branch.stages[1], run(bucket))["vector"]
            vectors[end - len(bucket_vectors) : end] = bucket_vectors
            outputs.append([bucket_vectors])
        head_inputs = inputs | {f"{branch.name}_vectors": vectors}
        predictions = label.predict_labels(backend.run("head", head_inputs)["probabilities"])
        return get_budget_metric(exact.spec)(validation.targets, predictions), outputs

    controlled = nncf.quantize_with_accuracy_control(
        read_model(),
        nncf.Dataset(calibration),
        nncf.Dataset(list(zip(buckets, ends, strict=True)), lambda item: item[0]),
        validate,
        max_drop=0.01,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=2, num_ranking_workers=1
        ),
        **settings,
    )
    openvino.save_model(controlled, paths["controlled"], compress_to_fp16=False)
