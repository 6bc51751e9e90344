import ast
import inspect
import sys

import pytest

from mmedge import MmedgeError
from mmedge.runtime.backends.cuda import tensorrt_builder, tensorrt_stage
from mmedge.runtime.backends.cuda.tensorrt_library import get_logger, import_tensorrt
from tests.support.engines import build_stage_engine

rtx = pytest.importorskip("tensorrt_rtx")


def test_a_parse_error_names_the_graph_file(bundle):
    with pytest.raises(MmedgeError, match=r"could not parse .*tokenizer\.json"):
        build_stage_engine(rtx, bundle, "head", graph="tokenizer.json")


def test_tensorrt_rtx_builds_for_a_supported_gpu_and_rejects_others(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert build_stage_engine(import_tensorrt("sm_80"), bundle, "head", "sm_80")
    for architecture in ("sm_75", "sm_87", "sm_90"):
        with pytest.raises(MmedgeError, match=f"does not support {architecture}"):
            import_tensorrt(architecture)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_the_timing_cache_calls_match_a_real_builders_signatures():
    """Only TensorRT uses them. TensorRT-RTX has the same methods, as no-ops."""
    config = rtx.Builder(get_logger(rtx)).create_builder_config()
    timing_cache = tensorrt_builder._attach_timing_cache(rtx, config, b"")
    assert isinstance(timing_cache, rtx.ITimingCache)
    assert isinstance(config.get_timing_cache().serialize(), rtx.IHostMemory)


@pytest.mark.parametrize("module", ["tensorrt_rtx", "tensorrt_lean"])
def test_the_calls_that_need_a_gpu_match_the_real_signatures(module):
    trt = pytest.importorskip(module)
    owners = {
        "context": trt.IExecutionContext,
        "self._engine": trt.ICudaEngine,
        "self._runtime": trt.Runtime,
        "config": rtx.IRuntimeConfig,
    }
    checked_methods = set()
    for call in ast.walk(ast.parse(inspect.getsource(tensorrt_stage.TensorRTStage))):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            if (owner := owners.get(ast.unparse(call.func.value))) is None:
                continue
            lines = getattr(owner, call.func.attr).__doc__.splitlines()
            signatures = [line.split("->")[0] for line in lines if f"{call.func.attr}(self" in line]
            argument_counts = [
                (signature.count(": ") - 1 - len(call.args), signature.count(" = "))
                for signature in signatures
            ]
            is_valid = any(0 <= omitted <= optional for omitted, optional in argument_counts)
            assert is_valid, signatures
            checked_methods.add(call.func.attr)
    assert len(checked_methods) == 13
    assert trt.ExecutionContextAllocationStrategy.USER_MANAGED is not None
    assert rtx.IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy
    assert rtx.DynamicShapesKernelSpecializationStrategy.EAGER is not None
