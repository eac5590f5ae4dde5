// Emulated streams and graphs. Work runs immediately, unless its stream is capturing a graph.
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "platform.h"

namespace pm::gpu {
namespace emulated {

struct Queue {
  int card = current_card();
  Flag flag = StreamDefault;
  bool capturing = false;
  std::vector<std::function<Error_t()>> work;
};

namespace {

bool some_stream_is_capturing = false;
bool capture_is_relaxed = false;
thread_local StreamCaptureMode thread_mode = StreamCaptureModeGlobal;

// During a capture, a thread may allocate or wait only if it or the capture is in relaxed mode.
bool may_allocate_or_wait() {
  return !some_stream_is_capturing || capture_is_relaxed || thread_mode == StreamCaptureModeRelaxed;
}

bool is_independent(Stream_t stream) {
  return stream && stream->flag == StreamNonBlocking && !stream->capturing;
}

}  // namespace

bool is_capturing(Stream_t stream) { return stream && stream->capturing; }

Error_t submit(Stream_t stream, std::function<Error_t()> work) {
  if (stream && stream->card != current_card()) return "the stream belongs to another card";
  if (is_capturing(stream)) {
    stream->work.push_back(std::move(work));
    return Success;
  }
  if (some_stream_is_capturing && !is_independent(stream))
    return "work on another stream would be missing from the graph";
  const Access access(current_card());
  return work();
}

Error_t SetDevice(int device) {
  if (device < 0 || device >= kCards) return "no such device";
  return current_card() = device, Success;
}

Error_t MemGetInfo(size_t* free, size_t* total) {
  *total = kCardBytes;
  *free = kCardBytes - allocated_bytes(current_card());
  return Success;
}

Error_t MemcpyAsync(void* to, const void* from, size_t bytes, Flag kind, Stream_t stream) {
  emulated_counts.async_uploads += kind == MemcpyHostToDevice;
  return submit(stream, [=] { return std::memcpy(to, from, bytes), Success; });
}

Error_t MemsetAsync(void* to, int value, size_t bytes, Stream_t stream) {
  return submit(stream, [=] { return std::memset(to, value, bytes), Success; });
}

Error_t StreamSynchronize(Stream_t stream) {
  ++emulated_counts.synchronizations;
  const bool allowed =
      !some_stream_is_capturing || (is_independent(stream) && may_allocate_or_wait());
  return allowed ? Success : "cannot synchronise during graph capture";
}

Error_t StreamCreateWithFlags(Stream_t* stream, Flag flag) {
  *stream = new Queue;
  (*stream)->flag = flag;
  return Success;
}

Error_t StreamDestroy(Stream_t stream) { return delete stream, Success; }

Error_t ThreadExchangeStreamCaptureMode(StreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), Success;
}

Error_t StreamBeginCapture(Stream_t stream, StreamCaptureMode mode) {
  if (std::getenv("EMULATED_NO_GRAPHS")) return "not supported";
  some_stream_is_capturing = stream->capturing = true;
  capture_is_relaxed = mode == StreamCaptureModeRelaxed;
  return Success;
}

Error_t StreamEndCapture(Stream_t stream, Graph_t* graph) {
  some_stream_is_capturing = stream->capturing = false;
  *graph = new Queue;
  std::swap((*graph)->work, stream->work);
  return Success;
}

Error_t GraphLaunch(GraphExec_t graph, Stream_t stream) {
  ++emulated_counts.graph_launches;
  for (const auto& work : graph->work) {
    if (const Error_t error = submit(stream, work)) return error;
  }
  return Success;
}

}  // namespace emulated

emulated::Error_t allocate_mapped(void** memory, size_t bytes) {
  if (!emulated::may_allocate_or_wait()) return "cannot allocate during graph capture";
  return *memory = std::malloc(bytes), emulated::Success;
}

emulated::Error_t instantiate(emulated::GraphExec_t* executable, emulated::Graph_t graph) {
  return *executable = new emulated::Queue(*graph), emulated::Success;
}

emulated::Error_t read_card(int, Card* card, char* name, size_t size) {
  card->multiprocessors = 128;
  card->shared_bytes = EMULATED_SHARED_KIB * 1024;
  card->architecture = EMULATED_ARCHITECTURE;
  card->has_dependent_launch = EMULATED_ARCHITECTURE >= 90;
  return std::snprintf(name, size, "emulator"), emulated::Success;
}

}  // namespace pm::gpu
