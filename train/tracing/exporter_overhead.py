"""Removes fixed costs from `torch.onnx.export`, which runs once for each stage and opset."""

import copy
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch.fx.config
from onnxscript.rewriter import RewriteRule

_REGISTRY_CLASS = "torch.onnx._internal.exporter._registration:ONNXRegistry"


def omit_stack_traces() -> AbstractContextManager[object]:
    """PyTorch records one for each node, and the bundle keeps none."""
    return mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True)


@contextmanager
def reuse_operator_registry() -> Iterator[None]:
    """Build PyTorch's table of ONNX translations once for each opset.

    Each export otherwise parses the source of every translation again, for over half a second.
    PyTorch has no public way to pass the table in; if its private class moves, nothing is cached.
    """
    try:
        registry_class = pkgutil.resolve_name(_REGISTRY_CLASS)
        build_registry = registry_class.from_torchlib
    except (ImportError, AttributeError):
        yield
        return

    def copy_registry(*args: Any, **kwargs: Any) -> Any:
        """An export adds its custom translations to the registry that it receives."""
        registry = copy.copy(_call_cached(build_registry, *args, **kwargs))
        registry.functions = {op: list(functions) for op, functions in registry.functions.items()}
        return registry

    with mock.patch.object(registry_class, "from_torchlib", staticmethod(copy_registry)):
        yield


def skip_inapplicable_rewrites() -> AbstractContextManager[object]:
    """Try an optimizer rule only on nodes that have the operator at the root of its pattern.

    ONNX Script otherwise starts a match for each rule at each node, and some scan the whole graph.
    """
    try_rewrite = RewriteRule.try_rewrite

    def try_applicable_rewrite(
        rule: RewriteRule, model: Any, graph: Any, node: Any, **options: Any
    ) -> Any:
        is_applicable = _get_root_operator(rule) in (None, node.op_type)
        return try_rewrite(rule, model, graph, node, **options) if is_applicable else None

    return mock.patch.object(RewriteRule, "try_rewrite", try_applicable_rewrite)


@cache
def _get_root_operator(rule: RewriteRule) -> str | None:
    """None if the root can be any operator, or if the private attribute has moved."""
    pattern = getattr(rule, "_target_pattern", None)
    identifier = None if pattern is None else pattern.output_nodes[0].op_identifier()
    return identifier[1] if identifier else None


@cache
def _call_cached(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
