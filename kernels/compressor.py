"""Launches compressor.cu. All arrays are contiguous. `sources` is int32, and the others FP32."""

from collections.abc import Sequence

from mmedge.kernels.driver import CudaError, CudaModule, DeviceArray

_TILE_NODES = 32  # With more nodes, the kNN search is a separate launch.
_BLOCK_SIZE = 256
_TILES_BYTES = 38016


class CompressorKernels:
    def __init__(self, module: CudaModule) -> None:
        self._find_neighbors, self._match_edges, self._compress_nodes = (
            module.get_kernel(name) for name in ("find_neighbors", "match_edges", "compress_nodes")
        )

    def find_neighbors(self, nodes: DeviceArray, sources: DeviceArray, stream: int) -> None:
        (row_count, n, d), k = nodes.shape, sources.shape[2]
        grid_size = row_count * -(-n // _TILE_NODES)
        shared_bytes = _TILES_BYTES + 8 * k * _TILE_NODES
        arguments = [nodes, sources, n, d, k]
        self._find_neighbors.launch(grid_size, _BLOCK_SIZE, shared_bytes, stream, arguments)

    def match_edges(
        self, scores: DeviceArray, sources: DeviceArray, edge_mask: DeviceArray, stream: int
    ) -> None:
        row_count, n, k = scores.shape
        shared_bytes = self._get_graph_bytes(n, k)
        arguments = [scores, sources, edge_mask, n, k]
        self._match_edges.launch(row_count, _BLOCK_SIZE, shared_bytes, stream, arguments)

    def compress(
        self,
        inputs: Sequence[DeviceArray],
        weights: Sequence[DeviceArray],
        sources: DeviceArray,
        output: DeviceArray,
        stream: int,
    ) -> None:
        """`inputs` are nodes, logits and values. `weights` are query, attention and bias.

        `sources` is scratch memory.
        """
        nodes, *projections = inputs
        (row_count, n, d), k = nodes.shape, sources.shape[2]
        shared_bytes = self._get_graph_bytes(n, k) + (_TILES_BYTES if n <= _TILE_NODES else 0)
        if n > _TILE_NODES:
            self.find_neighbors(nodes, sources, stream)
        arguments = [nodes, sources, *projections, *weights, output, n, d, k]
        self._compress_nodes.launch(row_count, _BLOCK_SIZE, shared_bytes, stream, arguments)

    def _get_graph_bytes(self, n: int, k: int) -> int:
        if (size := 4 * n * (2 * k + 3)) > self._compress_nodes.max_shared_bytes:
            raise CudaError(
                f"{n} nodes with k = {k} exceed this GPU's shared memory; train with a lower --k, "
                "or use --device cpu"
            )
        return size
