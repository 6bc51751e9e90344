// MAGNUM's compressor: kNN, EdgePool, and the virtual node's GATv2 attention.
//
// The reference is train/methods/magnum/compressor.py, and ties are broken in the same way. A row
// of up to TILE_NODES nodes runs in one block of `compress_nodes`. In a larger row the distances
// dominate the cost, so `find_neighbors` first computes them with one block per tile. Training uses
// `find_neighbors` and `match_edges`.

namespace {

constexpr int WARP_SIZE = 32, BLOCK_SIZE = 256, WARPS_PER_BLOCK = BLOCK_SIZE / WARP_SIZE;
constexpr unsigned FULL_MASK = 0xffffffffu;
constexpr float MAX_VALUE = 3.0e38f;

// Distances are computed tile by tile. A lane handles one source and its warp's TARGETS_PER_WARP
// targets, so no sum crosses lanes. The odd pitches avoid shared memory bank conflicts.
constexpr int TILE_NODES = WARP_SIZE, TILE_CHANNELS = 128;
constexpr int TARGETS_PER_WARP = TILE_NODES / WARPS_PER_BLOCK;
struct Tiles {
  float4 targets[TILE_NODES][TILE_CHANNELS / 4 + 1], sources[TILE_NODES][TILE_CHANNELS / 4 + 1];
  float distances[TILE_NODES][TILE_NODES + 1];
};
static_assert(sizeof(Tiles) == 38016, "must equal _TILES_BYTES in compressor.py");

// A node's `matches` entry is one of these, or the edge whose source was merged into the node.
constexpr int UNMATCHED = -1;
constexpr int MERGED_SOURCE = -2;

// A row's kNN graph in shared memory, (2 * k + 3) * n words. The target of edge e is node e / k.
struct KnnGraph {
  int n, k;
  unsigned long long* best_keys;
  float* scores;
  int *sources, *matches;

  __device__ KnnGraph(void* memory, int n, int k) : n(n), k(k) {
    best_keys = static_cast<unsigned long long*>(memory);
    scores = reinterpret_cast<float*>(best_keys + n);
    sources = reinterpret_cast<int*>(scores + n * k);
    matches = sources + n * k;
  }
};

__device__ inline float warp_reduce_sum(float value) {
  for (int offset = WARP_SIZE / 2; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(FULL_MASK, value, offset);
  }
  return value;
}

__device__ inline float warp_reduce_max(float value) {
  for (int offset = WARP_SIZE / 2; offset > 0; offset /= 2) {
    value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, offset));
  }
  return value;
}

__device__ inline void load_tile(const float* nodes, int n, int d, int node_start,
                                 int channel_start, float4 (*tile)[TILE_CHANNELS / 4 + 1]) {
  constexpr int NODE_STRIDE = BLOCK_SIZE / TILE_CHANNELS;
  const int c = threadIdx.x % TILE_CHANNELS, node_offset = threadIdx.x / TILE_CHANNELS;
  float registers[TILE_NODES / NODE_STRIDE];  // All loads are in flight before the first store.
#pragma unroll
  for (int i = 0; i < TILE_NODES / NODE_STRIDE; ++i) {
    const int node = node_start + node_offset + i * NODE_STRIDE;
    registers[i] = node < n && channel_start + c < d ? nodes[node * d + channel_start + c] : 0.f;
  }
#pragma unroll
  for (int i = 0; i < TILE_NODES / NODE_STRIDE; ++i) {
    reinterpret_cast<float*>(tile[node_offset + i * NODE_STRIDE])[c] = registers[i];
  }
}

// Squared distances between the tiles at `target_start` and `source_start`.
__device__ void compute_distances(const float* nodes, int n, int d, int target_start,
                                  int source_start, Tiles& tiles) {
  const int lane = threadIdx.x % WARP_SIZE;
  const int warp_offset = threadIdx.x / WARP_SIZE * TARGETS_PER_WARP;
  const float4* source = source_start == target_start ? tiles.targets[lane] : tiles.sources[lane];
  float sums[TARGETS_PER_WARP] = {};
  for (int channel_start = 0; channel_start < d; channel_start += TILE_CHANNELS) {
    load_tile(nodes, n, d, target_start, channel_start, tiles.targets);
    if (source_start != target_start) {
      load_tile(nodes, n, d, source_start, channel_start, tiles.sources);
    }
    __syncthreads();
    if (target_start + warp_offset < n) {
#pragma unroll 4
      for (int c = 0; c < TILE_CHANNELS / 4; ++c) {
        const float4 s = source[c];
#pragma unroll
        for (int i = 0; i < TARGETS_PER_WARP; ++i) {
          const float4 t = tiles.targets[warp_offset + i][c];
          const float x = t.x - s.x, y = t.y - s.y, z = t.z - s.z, w = t.w - s.w;
          sums[i] = fmaf(w, w, fmaf(z, z, fmaf(y, y, fmaf(x, x, sums[i]))));
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < TARGETS_PER_WARP; ++i) {
    tiles.distances[warp_offset + i][lane] = fminf(sums[i], MAX_VALUE);  // Also replaces NaN.
  }
  __syncthreads();
}

// Thread i finds the k nearest neighbors of node `target_start + i`, and writes them to its row of
// `sources` in ascending order of index. `top_distances` is scratch memory of the same shape.
__device__ void select_top_k(const float* nodes, int n, int d, int k, int target_start,
                             Tiles& tiles, int* sources, float* top_distances) {
  const int target = target_start + threadIdx.x;
  const bool has_target = threadIdx.x < TILE_NODES && target < n;
  sources += threadIdx.x % TILE_NODES * k;
  top_distances += threadIdx.x % TILE_NODES * k;
  int count = 0;
  for (int source_start = 0; source_start < n; source_start += TILE_NODES) {
    compute_distances(nodes, n, d, target_start, source_start, tiles);
    for (int s = source_start; has_target && s < n && s < source_start + TILE_NODES; ++s) {
      const float distance = tiles.distances[threadIdx.x][s - source_start];
      if (s == target || (count == k && distance >= top_distances[k - 1])) continue;
      int j = count < k ? count++ : k - 1;
      for (; j > 0 && distance < top_distances[j - 1]; --j) {  // The lower index wins a tie.
        top_distances[j] = top_distances[j - 1];
        sources[j] = sources[j - 1];
      }
      top_distances[j] = distance;
      sources[j] = s;
    }
  }
  for (int i = 1; has_target && i < k; ++i) {
    const int source = sources[i];
    int j = i;
    for (; j > 0 && source < sources[j - 1]; --j) sources[j] = sources[j - 1];
    sources[j] = source;
  }
  __syncthreads();
}

// The softmax sums in source order, so that tied scores are bitwise equal.
__device__ void score_edges(const float* logits, int k, const int* sources, float* scores) {
  float max_logit = -MAX_VALUE, total = 0.f;
  for (int j = 0; j < k; ++j) max_logit = fmaxf(max_logit, scores[j] = logits[sources[j]]);
  for (int j = 0; j < k; ++j) total += scores[j] = expf(scores[j] - max_logit);
  for (int j = 0; j < k; ++j) scores[j] = 0.5f + scores[j] / total;
}

// Greedy matching selects every locally dominant edge (the best available one at both endpoints),
// whatever it selects earlier. Each round selects all of them in parallel, so a few rounds replace
// n / 2 sequential steps.
__device__ void match_greedily(const KnnGraph& graph) {
  for (int node = threadIdx.x; node < graph.n; node += BLOCK_SIZE) graph.matches[node] = UNMATCHED;
  for (;;) {
    for (int node = threadIdx.x; node < graph.n; node += BLOCK_SIZE) graph.best_keys[node] = 0;
    __syncthreads();
    bool has_candidate = false;
    for (int e = threadIdx.x; e < graph.n * graph.k; e += BLOCK_SIZE) {
      const int target = e / graph.k, source = graph.sources[e];
      if (graph.scores[e] > 0.f && graph.matches[target] == UNMATCHED &&
          graph.matches[source] == UNMATCHED) {
        // Positive floats sort like their bit patterns. The lower edge index wins a tie.
        const unsigned long long score_bits = __float_as_uint(graph.scores[e]);
        const unsigned long long key = score_bits << 32 | ~static_cast<unsigned>(e);
        atomicMax(&graph.best_keys[target], key);
        atomicMax(&graph.best_keys[source], key);
        has_candidate = true;
      }
    }
    if (!__syncthreads_or(has_candidate)) return;
    for (int node = threadIdx.x; node < graph.n; node += BLOCK_SIZE) {
      const unsigned long long key = graph.best_keys[node];
      const int e = ~static_cast<unsigned>(key);
      if (key && e / graph.k == node && graph.best_keys[graph.sources[e]] == key) {
        graph.matches[node] = e;
        graph.matches[graph.sources[e]] = MERGED_SOURCE;
      }
    }
    __syncthreads();
  }
}

// Each node's weight in the output. Merging is linear, so an edge's endpoints get the same weight.
__device__ const float* compute_node_weights(const KnnGraph& graph, const float* values,
                                             const float* query, const float* attention, int d) {
  float *energies = reinterpret_cast<float*>(graph.best_keys), *weights = energies + graph.n;
  const int lane = threadIdx.x % WARP_SIZE;
  for (int node = threadIdx.x / WARP_SIZE; node < graph.n; node += WARPS_PER_BLOCK) {
    const int e = graph.matches[node];
    float sum = 0.f;
    if (e != MERGED_SOURCE) {
      const float* target_values = values + node * d;
      const float* source_values = e < 0 ? target_values : values + graph.sources[e] * d;
      const float scale = e < 0 ? 0.5f : graph.scores[e];
#pragma unroll 8
      for (int c = lane; c < d; c += WARP_SIZE) {
        const float x = scale * (target_values[c] + source_values[c]) + query[c];
        sum += attention[c] * (x > 0.f ? x : 0.2f * x);
      }
    }
    sum = warp_reduce_sum(sum);
    if (lane == 0) energies[node] = e == MERGED_SOURCE ? -MAX_VALUE : sum;
  }
  __syncthreads();
  float max_energy = -MAX_VALUE, total = 0.f;
  for (int node = lane; node < graph.n; node += WARP_SIZE) {
    max_energy = fmaxf(max_energy, energies[node]);
  }
  max_energy = warp_reduce_max(max_energy);
  for (int node = lane; node < graph.n; node += WARP_SIZE) {
    total += expf(energies[node] - max_energy);
  }
  total = warp_reduce_sum(total);
  for (int node = threadIdx.x; node < graph.n; node += BLOCK_SIZE) {
    const int e = graph.matches[node];
    const float weight = expf(energies[node] - max_energy) / total;
    if (e == UNMATCHED) weights[node] = weight;
    if (e >= 0) weights[node] = weights[graph.sources[e]] = weight * graph.scores[e];
  }
  __syncthreads();
  return weights;
}

}  // namespace

extern __shared__ float4 shared_memory[];

// One block per tile of each row. nodes: [rows, n, d]. sources: [rows, n, k], with 0 < k < n.
// Shared memory: Tiles, then 2 * k * TILE_NODES words.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    find_neighbors(const float* __restrict__ nodes, int* __restrict__ sources, int n, int d,
                   int k) {
  const int tiles_per_row = (n + TILE_NODES - 1) / TILE_NODES;
  const int target_start = blockIdx.x % tiles_per_row * TILE_NODES;
  const long long row = blockIdx.x / tiles_per_row;
  Tiles* tiles = reinterpret_cast<Tiles*>(shared_memory);
  int* tile_sources = reinterpret_cast<int*>(tiles + 1);
  float* top_distances = reinterpret_cast<float*>(tile_sources + TILE_NODES * k);
  select_top_k(nodes + row * n * d, n, d, k, target_start, *tiles, tile_sources, top_distances);
  for (int e = threadIdx.x; e < TILE_NODES * k && target_start * k + e < n * k; e += BLOCK_SIZE) {
    sources[(row * n + target_start) * k + e] = tile_sources[e];
  }
}

// One block per row. scores, sources, edge_mask: [rows, n, k]. Shared memory: KnnGraph.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    match_edges(const float* __restrict__ scores, const int* __restrict__ sources,
                float* __restrict__ edge_mask, int n, int k) {
  const long long row_offset = static_cast<long long>(blockIdx.x) * n * k;
  const KnnGraph graph(shared_memory, n, k);
  for (int e = threadIdx.x; e < n * k; e += BLOCK_SIZE) {
    graph.scores[e] = scores[row_offset + e];
    graph.sources[e] = sources[row_offset + e];
  }
  match_greedily(graph);
  for (int e = threadIdx.x; e < n * k; e += BLOCK_SIZE) {
    edge_mask[row_offset + e] = graph.matches[e / k] == e;
  }
}

// One block per row. nodes, values: [rows, n, d]. logits: [rows, n]. query, attention, bias: [d].
// output: [rows, d]. k < n. If n > TILE_NODES, `sources` is the output of `find_neighbors`.
// Shared memory: Tiles if n <= TILE_NODES, then KnnGraph.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    compress_nodes(const float* __restrict__ nodes, const int* __restrict__ sources,
                   const float* __restrict__ logits, const float* __restrict__ values,
                   const float* __restrict__ query, const float* __restrict__ attention,
                   const float* __restrict__ bias, float* __restrict__ output, int n, int d,
                   int k) {
  const long long row = blockIdx.x;
  Tiles* tiles = reinterpret_cast<Tiles*>(shared_memory);
  const KnnGraph graph(n <= TILE_NODES ? tiles + 1 : tiles, n, k);
  if (n > TILE_NODES) {
    for (int e = threadIdx.x; e < n * k; e += BLOCK_SIZE) {
      graph.sources[e] = sources[row * n * k + e];
    }
    __syncthreads();
  } else if (k > 0) {
    select_top_k(nodes + row * n * d, n, d, k, 0, *tiles, graph.sources, graph.scores);
  }
  for (int node = threadIdx.x; node < n; node += BLOCK_SIZE) {
    score_edges(logits + row * n, k, graph.sources + node * k, graph.scores + node * k);
  }
  match_greedily(graph);
  values += row * n * d;
  const float* weights = compute_node_weights(graph, values, query, attention, d);
  for (int c = threadIdx.x; c < d; c += BLOCK_SIZE) {
    float sum = 0.f;
#pragma unroll 8
    for (int node = 0; node < n; ++node) sum = fmaf(weights[node], values[node * d + c], sum);
    output[row * d + c] = sum + bias[c];
  }
}
