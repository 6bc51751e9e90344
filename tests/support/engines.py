import pytest

from mmedge.runtime.backends.cuda.tensorrt_builder import BuildTarget, build_engine
from mmedge.runtime.backends.cuda.tensorrt_profiles import list_profiles
from mmedge.runtime.bundle.loading import read_manifest


def build_stage_engine(trt, bundle, name, architecture="sm_89", graph=None):
    manifest = read_manifest(bundle)
    entry, target = manifest.stages[name], BuildTarget("test", architecture, 8 << 30)
    profiles = list_profiles(entry, manifest.spec.get_input_recipe(name))
    graph = bundle / (graph or entry.graphs["gpu"].files[0])
    return build_engine(trt, graph, entry, profiles, target)


def build_all_engines(bundle):
    """Build an engine from every stage with TensorRT-RTX. Returns the stage count."""
    rtx, stages = pytest.importorskip("tensorrt_rtx"), read_manifest(bundle).stages
    for name in stages:
        assert len(build_stage_engine(rtx, bundle, name)) > 1000
    return len(stages)
