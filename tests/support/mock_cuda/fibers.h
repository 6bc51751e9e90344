// Emulates the CUDA built-ins that the kernels use, on a CPU.
//
// Each thread of a block is a fiber. Fibers run round-robin between barriers, in ascending order in
// even blocks and descending order in odd ones, so a missing barrier produces a wrong result.
// Shared memory is initialized to NaN.
#undef _FORTIFY_SOURCE  // It forbids jumping to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(thread_count)

struct Dim { unsigned x; } threadIdx, blockIdx, blockDim;
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) ushort4 { unsigned short x, y, z, w; };
constexpr unsigned MAX_SHARED_BYTES = 64 << 10;  // A T4's, the smallest of any supported GPU.
float4 shared_memory[MAX_SHARED_BYTES / 16 + 64];

struct Barrier { unsigned arrived_count, generation; };
static Barrier block_barrier, warp_barriers[32];
static jmp_buf scheduler, fibers[1024];  // `swapcontext` would make a system call per switch.
static unsigned finished_count;
static bool is_finished[1024];

static void switch_fiber(jmp_buf from, jmp_buf to) { if (!_setjmp(from)) _longjmp(to, 1); }

static void wait_at_barrier(Barrier& barrier, unsigned thread_count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrived_count == thread_count) barrier = {0, generation + 1};
  do switch_fiber(fibers[threadIdx.x], scheduler); while (barrier.generation == generation);
}
static void __syncthreads() { wait_at_barrier(block_barrier, blockDim.x); }

static bool __syncthreads_or(bool predicate) {
  static unsigned last_true = -1, previous_true = -1;
  const unsigned generation = block_barrier.generation;
  if (predicate && last_true != generation) previous_true = last_true, last_true = generation;
  __syncthreads();
  return last_true == generation || previous_true == generation;
}

template <typename T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  static T lane_values[2][1024];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  const unsigned parity = barrier.generation % 2;
  lane_values[parity][threadIdx.x] = value;
  wait_at_barrier(barrier, 32);
  return lane_values[parity][threadIdx.x ^ lane_mask];
}

static void atomicMax(unsigned long long* address, unsigned long long value) {
  *address = std::max(*address, value);
}
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static float rsqrtf(float value) { return 1 / std::sqrt(value); }

static float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                          : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                         : std::ldexp(1.f * fraction, -24);
  return bits >> 15 ? -magnitude : magnitude;
}

static unsigned short float_to_half(float value) {
  const int sign = std::signbit(value) << 15;
  if (!(std::fabs(value) < 65520)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = value ? std::max(std::ilogb(value), -14) : -14;
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(std::fabs(value), 10 - exponent)));
}

static std::function<void()> thread_body;
static void run_thread() {
  for (;;) {
    switch_fiber(fibers[threadIdx.x], scheduler);
    thread_body();
    is_finished[threadIdx.x] = true;
    ++finished_count;
  }
}

static void start_fiber() {
  constexpr size_t STACK_BYTES = 1 << 15;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void run_block(unsigned shared_bytes) {
  static unsigned started_count;
  const unsigned thread_count = blockDim.x;
  for (; started_count < thread_count; ++started_count) threadIdx.x = started_count, start_fiber();
  auto* const bytes = reinterpret_cast<unsigned char*>(shared_memory);
  std::memset(bytes, 0xff, sizeof shared_memory);
  std::fill(is_finished, is_finished + thread_count, false);
  for (finished_count = 0; finished_count < thread_count;) {
    for (unsigned i = 0; i < thread_count; ++i) {
      threadIdx.x = blockIdx.x % 2 ? thread_count - 1 - i : i;
      if (!is_finished[threadIdx.x]) switch_fiber(scheduler, fibers[threadIdx.x]);
    }
  }
  const auto is_written = [](unsigned char byte) { return byte != 0xff; };
  if (std::any_of(bytes + shared_bytes, bytes + sizeof shared_memory, is_written)) std::abort();
}
