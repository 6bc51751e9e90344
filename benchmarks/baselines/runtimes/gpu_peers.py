"""The GPU's peers. Each takes one batch's host arrays by name, and returns its probabilities.

All have the checkpoint's weights in `transformers`. They get mmedge's preprocessing, with uint8
images, and the hand-built ones its graph step in batched operators.
"""

import copy
from contextlib import nullcontext

import numpy as np
import onnx_ir as ir
import torch
from transformers import masking_utils

from benchmarks.baselines.runtimes.paper_stack import GeometricCompressor
from mmedge.export.graph.tracing import StageTrace
from mmedge.runtime.backends.onnx_runtime import CUDA_PROVIDER, import_onnxruntime
from mmedge.runtime.bundle.manifest import StageEntry, TensorEntry
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.encoders.loading import load_pretrained
from mmedge.train.encoders.prompted import count_prompts
from mmedge.train.encoders.transformers_encoder import (
    TransformersImageEncoder,
    TransformersTextEncoder,
)
from mmedge.train.methods.magnum.compressor import Compressor
from mmedge.train.stage import HEAD, Stage, to_tensors

torch._dynamo.config.recompile_limit = 64  # Each stage and batch size is compiled separately.
# While it is traced, transformers may make a mask for an image, which rules out FlashAttention.
_needs_no_mask = masking_utils._ignore_bidirectional_mask_sdpa
masking_utils._ignore_bidirectional_mask_sdpa = lambda padding, *args, **kwargs: (
    padding is None or _needs_no_mask(padding, *args, **kwargs)
)


class MonolithicModel(Stage):
    """All of a model in one module, which runs every row through every branch."""

    outputs = ("probabilities",)

    def __init__(self, checkpoint, dtype):
        super().__init__()
        self.branches = checkpoint.metadata.spec.branches
        self.stages = torch.nn.ModuleDict(copy.deepcopy(checkpoint.stages))
        self.input_names = {b.name: [*self.stages[b.stages[0]].inputs] for b in self.branches}
        names = (
            f"{b}_{port}" for b, ports in self.input_names.items() for port in (*ports, "index")
        )
        self.inputs = dict.fromkeys(names, ())
        for name, stage in self.stages.items():
            if isinstance(stage, Compressor):
                self.stages[name] = StandardOperatorCompressor(stage)
        for branch in (branch for branch in self.branches if branch.has_encoder):
            first_stage, kind = self.stages[branch.stages[0]], branch.recipe.kind
            model = load_pretrained(checkpoint.metadata.encoders[branch.name], kind).model
            prompts, gray = first_stage.encoder.prompts, torch.full((3,), 127.5)
            if kind == "text":
                first_stage.encoder = TransformersTextEncoder(
                    model.to(dtype), count_prompts(prompts)
                )
            else:
                first_stage.encoder = TransformersImageEncoder(
                    model.to(dtype), count_prompts(prompts), gray, gray
                )
            first_stage.encoder.prompts = prompts

    def forward(self, *arrays, streams=None):
        inputs_by_name, inputs = dict(zip(self.inputs, arrays, strict=True)), []
        for i, branch in enumerate(self.branches):
            values = [
                inputs_by_name[f"{branch.name}_{port}"] for port in self.input_names[branch.name]
            ]
            if streams:
                streams[i].wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(streams[i]) if streams else nullcontext():
                for name in branch.stages:
                    values = self.stages[name](*values)
            inputs += [values[0], inputs_by_name[f"{branch.name}_index"]]
        for stream in streams or ():
            torch.cuda.current_stream().wait_stream(stream)
        return self.stages[HEAD](*inputs)


class StandardOperatorCompressor(torch.nn.Module):
    """The compressor without our kernels."""

    def __init__(self, compressor):
        super().__init__()
        self.compressor = compressor

    def forward(self, *inputs):
        return self.compressor.compress_nodes(*inputs, kernels=None)


class _GeometricBranch(torch.nn.Module):
    def __init__(self, stage, compressor):
        super().__init__()
        self.encoder, self.geometric = stage.encoder, GeometricCompressor(stage, compressor)

    def forward(self, *inputs):
        return (self.geometric(self.encoder(*inputs)),)


class _PassThrough(torch.nn.Module):
    def forward(self, *inputs):
        return inputs


def build_paper_stack(checkpoint, device):
    monolith = MonolithicModel(checkpoint, torch.float32)
    for first_stage, *later_stages in (branch.stages for branch in monolith.branches):
        if later_stages and isinstance(
            second_stage := monolith.stages[later_stages[0]], StandardOperatorCompressor
        ):
            monolith.stages[first_stage] = _GeometricBranch(
                monolith.stages[first_stage], second_stage.compressor
            )
            monolith.stages[later_stages[0]] = _PassThrough()
    monolith.to(device)
    return lambda arrays: monolith.run(to_tensors(arrays, device))["probabilities"].cpu().numpy()


def compile_stages(monolith, device):
    """A copy, with each stage under `torch.compile`."""
    monolith = copy.deepcopy(monolith).to(device)
    for stage in monolith.stages.values():
        stage.compile(fullgraph=True, dynamic=False)
    return monolith


def capture_cuda_graph(function, device):
    """Capture `function` as one CUDA graph. On a CPU, it is returned unchanged."""
    if device.type == "cpu":
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay():
        graph.replay()
        return result

    replay.function = function  # It holds the tensors that the graph reads.
    return replay


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def capture_whole_model(monolith, example, device, has_branch_streams):
    """One CUDA graph, from pinned input buffers to a pinned output buffer."""
    is_gpu = device.type == "cuda"
    pinned = {name: torch.tensor(example[name]) for name in monolith.inputs}
    pinned = {name: tensor.pin_memory() if is_gpu else tensor for name, tensor in pinned.items()}
    streams = (
        [torch.cuda.Stream() for _ in monolith.branches] if has_branch_streams and is_gpu else None
    )
    device_values = [tensor.to(device, copy=True) for tensor in pinned.values()]
    pinned_output = torch.empty(monolith(*device_values)[0].shape, pin_memory=is_gpu)

    def run_with_copies():
        for destination, source in zip(device_values, pinned.values(), strict=True):
            destination.copy_(source, non_blocking=True)
        pinned_output.copy_(monolith(*device_values, streams=streams)[0], non_blocking=True)

    replay = capture_cuda_graph(run_with_copies, device)
    views = {n: t.numpy() for n, t in pinned.items()}

    def run(arrays):
        for name, view in views.items():
            view[...] = arrays[name]
        replay()
        synchronize(device)
        return pinned_output.numpy().copy()

    return run


@torch.no_grad()
def save_graph(checkpoint_path, example, opset):
    """The hand-built model as one ONNX graph, with static shapes."""
    monolith = MonolithicModel(open_checkpoint(checkpoint_path), torch.float16)
    row_count = len(example[f"{monolith.branches[0].name}_index"])
    path = checkpoint_path.with_suffix(f".peer-{row_count}-{opset}.onnx")
    ir.save(
        StageTrace("peer", monolith, example).build_model(opset),
        path,
        external_data=f"{path.name}.data",
    )
    return path


def load_in_onnxruntime(path, example, class_count, device):
    """With bound buffers, and on a GPU its own CUDA graph."""
    ort, device_index = import_onnxruntime(), device.index or 0
    provider = (CUDA_PROVIDER, {"device_id": device_index, "enable_cuda_graph": "1"})
    if device.type == "cpu":
        provider = ("CPUExecutionProvider", {})
    session = ort.InferenceSession(path, providers=[provider])
    assert provider[0] in session.get_providers()
    binding, row_count = session.io_binding(), len(next(iter(example.values())))
    arrays = example | {"probabilities": np.zeros((row_count, class_count), np.float32)}
    device_values = {
        name: ort.OrtValue.ortvalue_from_numpy(array.copy(), device.type, device_index)
        for name, array in arrays.items()
    }
    for name in example:
        binding.bind_ortvalue_input(name, device_values[name])
    binding.bind_ortvalue_output("probabilities", device_values["probabilities"])

    def run(arrays):
        for name, array in arrays.items():
            device_values[name].update_inplace(array)
        session.run_with_iobinding(binding)
        return device_values["probabilities"].numpy().copy()

    return run


def build_static_entry(example, class_count):
    inputs = [
        TensorEntry(name=n, dtype=a.dtype.name, shape=list(a.shape)) for n, a in example.items()
    ]
    output = TensorEntry(
        name="probabilities", dtype="float32", shape=[inputs[0].shape[0], class_count]
    )
    return StageEntry(inputs=inputs, outputs=[output], limits={}, graphs={}, self_test="")


def load_in_tensorrt(path, example, class_count, device):
    """One engine with static shapes. Our executor provides pinned buffers and a CUDA graph."""
    from mmedge.kernels.driver import Gpu
    from mmedge.runtime.backends.cuda.executor import CudaExecutor
    from mmedge.runtime.backends.cuda.tensorrt_profiles import list_profiles
    from mmedge.runtime.backends.cuda.tensorrt_stage import TensorRTStage

    gpu = Gpu(device.index or 0)
    with gpu.push_context():
        executor = CudaExecutor("tensorrt", gpu, [])
        entry = build_static_entry(example, class_count)
        executor.stages["whole"] = TensorRTStage(gpu, path, entry, list_profiles(entry), str(path))

    def run(arrays):
        with executor.open_session() as session:
            return session.fetch(session.run("whole", arrays)["probabilities"])

    return run
