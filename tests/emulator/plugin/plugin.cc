// A custom device for Paddle's CPU build, whose memory and streams are the emulator's. It has few
// of Paddle's kernels, so Paddle runs its own ops on the CPU, copying their tensors there and back.
#include <cstring>
#include <numeric>

#include "platform.h"

#pragma GCC visibility push(default)
#include "paddle/phi/backends/device_ext.h"
#pragma GCC visibility pop

namespace {

using namespace pm::gpu::emulated;

Counts& counts = emulated_counts;

C_Status status(Error_t error) { return error == Success ? C_SUCCESS : C_FAILED; }
Queue* queue(void* handle) { return static_cast<Queue*>(handle); }

// Counts the copy, and fails if either address is on the wrong side.
C_Status copy(int64_t* count, C_Device device, void* to, bool to_card, const void* from,
              bool from_card, size_t bytes) {
  if (bytes == 0) return C_SUCCESS;
  if (count) ++*count;
  if (is_on_a_card(to) != to_card || is_on_a_card(from) != from_card) return C_ERROR;
  const Access access(device->id);
  std::memmove(to, from, bytes);
  return C_SUCCESS;
}

C_Status synchronize() { return status(StreamSynchronize(nullptr)); }

void define_devices(C_DeviceInterface& api) {
  api.get_device_count = [](size_t* count) { return *count = kCards, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) { return std::iota(ids, ids + kCards, 0), C_SUCCESS; };
  api.set_device = [](C_Device device) { return status(SetDevice(device->id)); };
  api.get_device = [](C_Device device) { return device->id = current_card(), C_SUCCESS; };
}

// Work runs as soon as it is submitted, so events have nothing to track.
void define_streams(C_DeviceInterface& api) {
  api.create_stream = [](C_Device, C_Stream* stream) {
    return status(StreamCreateWithFlags(reinterpret_cast<Stream_t*>(stream), StreamDefault));
  };
  api.destroy_stream = [](C_Device, C_Stream stream) {
    return status(StreamDestroy(queue(stream)));
  };
  api.create_event = [](C_Device, C_Event* event) { return *event = nullptr, C_SUCCESS; };
  api.record_event = [](C_Device, C_Stream, C_Event) { return C_SUCCESS; };
  api.destroy_event = [](C_Device, C_Event) { return C_SUCCESS; };
  api.query_event = [](C_Device, C_Event) { return C_SUCCESS; };
  api.query_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  api.stream_wait_event = [](C_Device, C_Stream, C_Event) { return C_SUCCESS; };
  api.synchronize_device = [](C_Device) { return synchronize(); };
  api.synchronize_stream = [](C_Device, C_Stream) { return synchronize(); };
  api.synchronize_event = [](C_Device, C_Event) { return synchronize(); };
}

// Paddle can capture a custom device's graphs from version 3.3.
void define_graphs([[maybe_unused]] C_DeviceInterface& api) {
#if __has_include("paddle/phi/backends/custom/cuda_graph.h")
  // Paddle asks for these handles before it captures, and only needs them not to be null.
  const auto any_handle = [](C_Device device, auto* handle, auto...) {
    return std::memcpy(handle, &device, sizeof device), C_SUCCESS;
  };
  api.init_blas_handle = any_handle;
  api.init_blaslt_handle = any_handle;
  api.cuda_stream_begin_capture = [](C_Device, C_Stream stream, C_StreamCaptureMode mode) {
    const bool relaxed = mode == C_StreamCaptureModeRelaxed;
    return status(StreamBeginCapture(queue(stream),
                                     relaxed ? StreamCaptureModeRelaxed : StreamCaptureModeGlobal));
  };
  api.cuda_stream_end_captrue = [](C_Device, C_Stream stream, C_CudaGraph* graph) {
    return status(StreamEndCapture(queue(stream), reinterpret_cast<Graph_t*>(graph)));
  };
  api.cuda_stream_capture_info = [](C_Device, C_Stream stream, C_StreamCaptureStatus* state,
                                    unsigned long long* id, auto...) {
    *state = C_StreamCaptureStatus(is_capturing(queue(stream)));
    if (id) *id = 1;
    return C_SUCCESS;
  };
  api.cuda_graph_get_nodes = [](C_CudaGraph, C_CudaGraphNode*, size_t* count) {
    return *count = 1, C_SUCCESS;
  };
  api.get_parameter_setter_for_exec_graph = [](C_CudaGraph, C_GraphHookManager* hooks) {
    return *hooks = {}, C_SUCCESS;
  };
  api.cuda_graph_instantiate = [](C_GraphExec* executable, C_CudaGraph* graph, auto...) {
    return *executable = reinterpret_cast<C_GraphExec>(*graph), C_SUCCESS;
  };
  api.cuda_graph_launch = [](C_Device, C_GraphExec graph, C_Stream stream) {
    return status(GraphLaunch(queue(graph), queue(stream)));
  };
  api.cuda_graph_destroy = [](C_CudaGraph graph) { return status(GraphDestroy(queue(graph))); };
  api.cuda_graph_exec_destroy = [](C_GraphExec) { return C_SUCCESS; };
  api.cuda_thread_exchange_stream_capthure_mode = [](C_StreamCaptureMode*) { return C_SUCCESS; };
#endif
}

void define_memory(C_DeviceInterface& api) {
  api.device_memory_allocate = [](C_Device device, void** memory, size_t bytes) {
    return (*memory = allocate(device->id, bytes)) ? C_SUCCESS : C_FAILED;
  };
  api.device_memory_deallocate = [](C_Device device, void* memory, size_t) {
    return deallocate(device->id, memory), C_SUCCESS;
  };
  api.device_memory_stats = [](C_Device device, size_t* total, size_t* free) {
    return *total = kCardBytes, *free = kCardBytes - allocated_bytes(device->id), C_SUCCESS;
  };
  api.device_min_chunk_size = [](C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
  api.memory_copy_h2d = [](C_Device device, void* to, const void* from, size_t bytes) {
    return copy(&counts.blocking_uploads, device, to, true, from, false, bytes);
  };
  api.async_memory_copy_h2d = [](C_Device device, C_Stream, void* to, const void* from,
                                 size_t bytes) {
    return copy(&counts.async_uploads, device, to, true, from, false, bytes);
  };
  api.memory_copy_d2h = [](C_Device device, void* to, const void* from, size_t bytes) {
    return copy(&counts.read_backs, device, to, false, from, true, bytes);
  };
  api.memory_copy_d2d = [](C_Device device, void* to, const void* from, size_t bytes) {
    return copy(nullptr, device, to, true, from, true, bytes);
  };
  api.async_memory_copy_d2d = [](C_Device device, C_Stream, void* to, const void* from,
                                 size_t bytes) {
    return copy(nullptr, device, to, true, from, true, bytes);
  };
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("emulator");
  params->sub_device_type = const_cast<char*>("");
  C_DeviceInterface& api = *params->interface = {};
  api.size = sizeof api;
  define_devices(api);
  define_streams(api);
  define_graphs(api);
  define_memory(api);
}
