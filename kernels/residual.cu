// A transformer's residual addition and the LayerNorm after it, fused into one pass over memory.
//
// The residual stream stays in FP32. The update is FP16 or BF16, and so is the normalized output,
// which feeds the next matmul. The reference is `add_norm` in train/encoders/half_precision.py.

namespace {

#ifdef __CUDACC__  // NVRTC has no cuda_fp16.h. A CPU build defines these two functions itself.
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

__device__ inline float upcast(unsigned short bits, bool is_bf16) {
  return is_bf16 ? __uint_as_float(static_cast<unsigned>(bits) << 16) : half_to_float(bits);
}

__device__ inline unsigned short downcast(float value, bool is_bf16) {
  if (!is_bf16) return float_to_half(value);
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Round half to even.
}

// `warp_sums` has one word per warp, and cannot be reused for a second reduction.
__device__ inline float block_reduce_sum(float value, float* warp_sums) {
  for (int offset = 16; offset > 0; offset /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, offset);
  }
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0.f;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += warp_sums[warp];
  return total;
}

}  // namespace

extern __shared__ float4 shared_memory[];

// One block per row, with one thread per four of the `width` channels, rounded up to full warps.
// `residual` becomes the sum, or the normalized sum if `is_post_norm`. Shared memory: 64 words.
extern "C" __global__ void add_norm(float4* __restrict__ residual,
                                    const ushort4* __restrict__ update,
                                    const float4* __restrict__ weight,
                                    const float4* __restrict__ bias, ushort4* __restrict__ output,
                                    int width, float epsilon, int is_post_norm, int is_bf16) {
  float* warp_sums = reinterpret_cast<float*>(shared_memory);
  const bool is_in_bounds = threadIdx.x < width / 4;
  const long long index = static_cast<long long>(blockIdx.x) * (width / 4) + threadIdx.x;
  float4 x = {}, w = {}, b = {};
  if (is_in_bounds) {
    const float4 r = residual[index];
    const ushort4 u = update[index];
    w = weight[threadIdx.x];
    b = bias[threadIdx.x];
    x = {r.x + upcast(u.x, is_bf16), r.y + upcast(u.y, is_bf16), r.z + upcast(u.z, is_bf16),
         r.w + upcast(u.w, is_bf16)};
  }
  const float mean = block_reduce_sum(x.x + x.y + x.z + x.w, warp_sums) / width;
  const float4 c = {x.x - mean, x.y - mean, x.z - mean, x.w - mean};
  const float square_sum = is_in_bounds ? c.x * c.x + c.y * c.y + c.z * c.z + c.w * c.w : 0.f;
  const float scale = rsqrtf(block_reduce_sum(square_sum, warp_sums + 32) / width + epsilon);
  if (!is_in_bounds) return;
  const float4 y = {c.x * scale * w.x + b.x, c.y * scale * w.y + b.y, c.z * scale * w.z + b.z,
                    c.w * scale * w.w + b.w};
  residual[index] = is_post_norm ? y : x;
  output[index] = {downcast(y.x, is_bf16), downcast(y.y, is_bf16), downcast(y.z, is_bf16),
                   downcast(y.w, is_bf16)};
}
