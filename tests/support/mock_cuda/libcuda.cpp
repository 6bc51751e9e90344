// A mock of the CUDA driver API that runs the kernels' source code on the CPU.
//
// Execution is lazy: a command runs only when a synchronization or an event requires it, so a
// missing dependency produces a wrong result. With `eager_streams`, the other streams instead run
// as far ahead as their dependencies allow, which exposes a buffer that is reused too early. A new
// allocation is filled with NaN and ends at a guard page. Stream capture rejects the same calls as
// the real driver.
#include "fibers.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "compressor.cu"
#include "residual.cu"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500,
       CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED };

using Work = std::function<void()>;
enum NodeType { KERNEL_NODE, MEMCPY_NODE, MEMSET_NODE, HOST_NODE };
enum MemoryType { HOST_MEMORY = 1, DEVICE_MEMORY, UNIFIED_MEMORY = 4 };
struct Node { Work work; NodeType type; const void *source, *destination; };
using Graph = std::vector<Node>;
struct Stream;
struct Event { Stream* stream; size_t count; };  // Complete after `count` commands of `stream`.
struct Command { Work work; Event dependency; };
struct Stream {
  std::deque<Command> commands;
  size_t completed_count;
  Graph* capture;
  bool is_invalidated;
};

extern "C" {
int allocations, launches, graph_launches, live_graphs, synchronizations, eager_streams;
int driver_version = 13000, texture_alignment = 512;
long long free_bytes = 1 << 30;
}
static std::recursive_mutex mutex;
static std::vector<Stream*> streams;
static std::map<void*, size_t> allocation_sizes;
static std::map<const char*, size_t> device_allocation_sizes;
static thread_local int context_depth;
static thread_local Stream* capturing_stream;

#define REQUIRE_CONTEXT std::lock_guard lock(mutex); if (!context_depth) return INVALID_CONTEXT
#define FORBID_CAPTURE \
  if (capturing_stream) return capturing_stream->is_invalidated = true, CAPTURE_UNSUPPORTED

static void run_next_command(Stream* stream) {
  const Command command = stream->commands.front();
  stream->commands.pop_front();
  if (command.work) command.work();
  ++stream->completed_count;
}

static bool is_ready(const Stream* stream) {
  if (stream->commands.empty()) return false;
  const Event& dependency = stream->commands.front().dependency;
  return !dependency.stream || dependency.stream->completed_count >= dependency.count;
}

static void run_until(Event event) {
  while (event.stream && event.stream->completed_count < event.count) {
    for (Stream* other : streams) {
      while (eager_streams && other != event.stream && is_ready(other)) run_next_command(other);
    }
    if (is_ready(event.stream)) run_next_command(event.stream);
    else run_until(event.stream->commands.front().dependency);
  }
}

static Event record_event(Stream* stream) {
  return {stream, stream->completed_count + stream->commands.size()};
}

// Work on the null stream runs synchronously.
static int enqueue(Stream* stream, const Node& node) {
  REQUIRE_CONTEXT;
  if (!stream) node.work();
  else if (!stream->capture) stream->commands.push_back({node.work, {}});
  else if (stream->is_invalidated) return CAPTURE_INVALIDATED;
  else stream->capture->push_back(node);
  return 0;
}

static MemoryType get_memory_type(const void* pointer) {
  const auto next = device_allocation_sizes.upper_bound(static_cast<const char*>(pointer));
  if (next == device_allocation_sizes.begin()) return HOST_MEMORY;
  const auto [start, size] = *std::prev(next);
  return pointer < start + size ? DEVICE_MEMORY : HOST_MEMORY;
}

struct Kernel { std::function<Work(void**)> bind; unsigned max_shared_bytes = 48 << 10; };
template <typename... Types> static Kernel make_kernel(void (*function)(Types...)) {
  return {[=](void** params) -> Work {
    const std::tuple<Types...> arguments{*static_cast<Types*>(*params++)...};
    return [=] { std::apply(function, arguments); };
  }};
}

extern "C" {
int cuInit(unsigned) { return 0; }
int cuGetExportTable(const void**, const void*) { return NOT_FOUND; }  // NVRTC's cache calls it.
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int) { return *device = 0, 0; }
int cuDeviceGetName(char* name, int, int) { return std::strcpy(name, "CPU mock"), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> values = {
      {14, texture_alignment}, {75, 8}, {76, 7}, {97, MAX_SHARED_BYTES}};
  return values.count(attribute) ? *value = values.at(attribute), 0 : INVALID_VALUE;
}
int cuDeviceTotalMem(size_t* size, int) { return *size = 1 << 30, 0; }
int cuDriverGetVersion(int* version) { return *version = driver_version, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, 0; }
int cuCtxPushCurrent(void* context) {
  return ++context_depth, context == &mutex ? 0 : INVALID_CONTEXT;
}
int cuCtxPopCurrent(void**) { return --context_depth, 0; }
int get_context_depth() { return context_depth; }

int cuModuleLoadData(void** module, const char* image) {
  REQUIRE_CONTEXT;
  return *module = &mutex, std::strncmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}
int cuModuleGetFunction(Kernel** function, void*, const char* name) {
  static std::map<std::string, Kernel> kernels = {
      {"find_neighbors", make_kernel(find_neighbors)}, {"match_edges", make_kernel(match_edges)},
      {"compress_nodes", make_kernel(compress_nodes)}, {"add_norm", make_kernel(add_norm)}};
  return kernels.count(name) ? *function = &kernels[name], 0 : NOT_FOUND;
}
int cuFuncSetAttribute(Kernel* function, int attribute, unsigned value) {
  if (attribute != 8 || value > MAX_SHARED_BYTES) return INVALID_VALUE;
  return function->max_shared_bytes = value, 0;
}

int cuLaunchKernel(Kernel* function, unsigned grid_size, unsigned, unsigned, unsigned block_size,
                   unsigned, unsigned, unsigned shared_bytes, Stream* stream, void** params,
                   void**) {
  if (!grid_size || block_size > 1024 || shared_bytes > function->max_shared_bytes) {
    return INVALID_VALUE;
  }
  ++launches;
  return enqueue(stream, {[=, body = function->bind(params)] {
    thread_body = body;
    blockDim.x = block_size;
    for (blockIdx.x = 0; blockIdx.x < grid_size; ++blockIdx.x) run_block(shared_bytes);
  }, KERNEL_NODE});
}
// For the mocks of libraries, whose kernels are Python functions.
int launch_callback_kernel(Stream* stream, void (*function)()) {
  return enqueue(stream, {function, KERNEL_NODE});
}
int is_capturing(Stream* stream) { return stream->capture != nullptr; }
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return enqueue(stream, {[=] { function(data); }, HOST_NODE});
}
int cuMemcpyAsync(void* destination, const void* source, size_t size, Stream* stream) {
  const Work copy = [=] { std::memcpy(destination, source, size); };
  return enqueue(stream, {copy, MEMCPY_NODE, source, destination});
}
int cuMemsetD8Async(void* destination, unsigned char value, size_t size, Stream* stream) {
  return enqueue(stream, {[=] { std::memset(destination, value, size); }, MEMSET_NODE});
}

constexpr size_t PAGE_BYTES = 1 << 16;
static size_t round_up_to_page(size_t size) {
  return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}
int cuMemAllocHost(void** pointer, size_t size) {
  REQUIRE_CONTEXT;
  FORBID_CAPTURE;
  if (!size) return INVALID_VALUE;
  const size_t mapped = round_up_to_page(size);
  void* start = mmap(0, mapped + PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start, mapped, PROT_READ | PROT_WRITE);
  *pointer = std::memset(static_cast<char*>(start) + mapped - size, 0xff, size);
  return allocation_sizes[*pointer] = size, ++allocations, 0;
}
int cuMemFreeHost(char* pointer) {  // Addresses are never reused, so a use after free faults.
  REQUIRE_CONTEXT;
  FORBID_CAPTURE;
  const size_t size = allocation_sizes.at(pointer), mapped = round_up_to_page(size);
  mmap(pointer + size - mapped, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  return allocation_sizes.erase(pointer), 0;
}
int cuMemAlloc(void** pointer, size_t size) {
  REQUIRE_CONTEXT;
  if (static_cast<long long>(size) > free_bytes) return OUT_OF_MEMORY;
  const int status = cuMemAllocHost(pointer, size);
  if (!status) free_bytes -= device_allocation_sizes[static_cast<char*>(*pointer)] = size;
  return status;
}
int cuMemFree(char* pointer) {
  REQUIRE_CONTEXT;
  FORBID_CAPTURE;
  free_bytes += device_allocation_sizes.extract(pointer).mapped();
  return cuMemFreeHost(pointer);
}

int cuStreamCreate(Stream** result, unsigned) {
  REQUIRE_CONTEXT;
  return streams.push_back(*result = new Stream{}), 0;
}
int cuStreamSynchronize(Stream* stream) {
  REQUIRE_CONTEXT;
  FORBID_CAPTURE;
  if (stream->capture) return stream->is_invalidated = true, CAPTURE_UNSUPPORTED;
  return ++synchronizations, run_until(record_event(stream)), 0;
}
int cuEventCreate(Event** result, unsigned) {
  REQUIRE_CONTEXT;
  return *result = new Event{}, 0;
}
int cuEventRecord(Event* event, Stream* stream) {
  REQUIRE_CONTEXT;
  return stream->capture ? CAPTURE_UNSUPPORTED : (*event = record_event(stream), 0);
}
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  REQUIRE_CONTEXT;
  return stream->capture ? CAPTURE_UNSUPPORTED : (stream->commands.push_back({{}, *event}), 0);
}

int cuStreamBeginCapture(Stream* stream, int) {
  REQUIRE_CONTEXT;
  if (!stream || stream->capture) return CAPTURE_UNSUPPORTED;
  return capturing_stream = stream, stream->capture = new Graph, stream->is_invalidated = false, 0;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  REQUIRE_CONTEXT;
  if (capturing_stream != stream) return INVALID_VALUE;
  *graph = std::exchange(stream->capture, nullptr);
  return capturing_stream = nullptr, stream->is_invalidated ? CAPTURE_INVALIDATED : 0;
}
int cuGraphInstantiateWithFlags(Graph** graph_exec, Graph* graph, unsigned long long) {
  REQUIRE_CONTEXT;
  return ++live_graphs, *graph_exec = new Graph(*graph), 0;
}
int cuGraphGetNodes(Graph* graph, Node** nodes, size_t* count) {
  for (size_t i = 0; nodes && i < std::min(*count, graph->size()); ++i) nodes[i] = &(*graph)[i];
  return *count = graph->size(), 0;
}
int cuGraphNodeGetType(Node* node, int* type) { return *type = node->type, 0; }
struct MemcpyOperand { size_t offsets[4], type; void* host; const void* device; size_t unused[4]; };
// CUDA_MEMCPY3D starts with the source and destination operands.
int cuGraphMemcpyNodeGetParams(Node* node, MemcpyOperand* operands) {
  if (node->type != MEMCPY_NODE) return INVALID_VALUE;
  operands[0] = {.type = UNIFIED_MEMORY, .device = node->source};
  operands[1] = {.type = UNIFIED_MEMORY, .device = node->destination};
  return 0;
}
int cuPointerGetAttribute(int* value, int attribute, const void* pointer) {
  REQUIRE_CONTEXT;
  return attribute == 2 ? *value = get_memory_type(pointer), 0 : INVALID_VALUE;
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* graph) { return --live_graphs, delete graph, 0; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  REQUIRE_CONTEXT;
  if (stream->capture) return stream->is_invalidated = true, CAPTURE_UNSUPPORTED;
  for (const Node& node : *graph) enqueue(stream, node);
  return ++graph_launches, 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW);
  const bool is_self_lookup = !std::strcmp(name, "cuGetProcAddress");  // By cuda-bindings 12.
  return *function = dlsym(self, is_self_lookup ? __func__ : name), 0;
}
}
