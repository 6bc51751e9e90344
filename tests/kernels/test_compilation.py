import pytest

from mmedge.kernels.compilation import compile_kernel
from mmedge.kernels.driver import CudaError

ENTRY_POINTS = {
    "compressor": ["find_neighbors", "match_edges", "compress_nodes"],
    "residual": ["add_norm"],
}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90", "sm_110"])
@pytest.mark.parametrize("source", ENTRY_POINTS)
def test_the_kernels_compile(source, architecture):
    cubin = compile_kernel(source, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{name}".encode() in cubin for name in ENTRY_POINTS[source])


def test_a_compilation_error_includes_the_compiler_log():
    with pytest.raises(CudaError, match=r"sm_1: .*architecture"):
        compile_kernel("compressor", "sm_1")
