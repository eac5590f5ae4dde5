// Emulated streams and graphs. Work runs immediately, unless its stream is capturing a graph.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "platform.h"

namespace pm::gpu {
namespace emulated {

struct Queue {
  bool capturing = false;
  std::vector<std::function<Error_t()>> work;
};

namespace {
int graph_launches = 0;
bool some_stream_is_capturing = false;
}  // namespace

Error_t submit(Stream_t stream, std::function<Error_t()> work) {
  if (stream && stream->capturing) {
    stream->work.push_back(std::move(work));
    return Success;
  }
  return some_stream_is_capturing ? "work on another stream would be missing from the graph"
                                  : work();
}

Error_t MemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{300} << 20;
  return Success;
}

Error_t MemcpyAsync(void* to, const void* from, size_t bytes, Flag, Stream_t stream) {
  return submit(stream, [=] { return std::memcpy(to, from, bytes), Success; });
}

Error_t MemsetAsync(void* to, int value, size_t bytes, Stream_t stream) {
  return submit(stream, [=] { return std::memset(to, value, bytes), Success; });
}

Error_t StreamSynchronize(Stream_t) {
  return some_stream_is_capturing ? "cannot synchronise during graph capture" : Success;
}

Error_t StreamCreateWithFlags(Stream_t* stream, Flag) { return *stream = new Queue, Success; }
Error_t StreamDestroy(Stream_t stream) { return delete stream, Success; }

Error_t StreamBeginCapture(Stream_t stream, Flag) {
  if (std::getenv("EMULATED_NO_GRAPHS")) return "not supported";
  some_stream_is_capturing = stream->capturing = true;
  return Success;
}

Error_t StreamEndCapture(Stream_t stream, Graph_t* graph) {
  some_stream_is_capturing = stream->capturing = false;
  *graph = new Queue{false, std::move(stream->work)};
  return Success;
}

Error_t GraphLaunch(GraphExec_t graph, Stream_t stream) {
  ++graph_launches;
  for (const auto& work : graph->work) {
    if (const Error_t error = submit(stream, work)) return error;
  }
  return Success;
}

}  // namespace emulated

emulated::Error_t allocate_mapped(void** memory, size_t bytes) {
  return *memory = std::malloc(bytes), emulated::Success;
}

emulated::Error_t instantiate(emulated::GraphExec_t* executable, emulated::Graph_t graph) {
  return *executable = new emulated::Queue(*graph), emulated::Success;
}

emulated::Error_t read_card(int, Card* card, char* name, size_t size) {
  card->multiprocessors = 128;
  card->shared_bytes = EMULATED_SHARED_KIB * 1024;
  card->architecture = EMULATED_ARCHITECTURE;
  return std::snprintf(name, size, "emulator"), emulated::Success;
}

}  // namespace pm::gpu

extern "C" __attribute__((visibility("default"))) int emulated_graph_launches() {
  return pm::gpu::emulated::graph_launches;
}
