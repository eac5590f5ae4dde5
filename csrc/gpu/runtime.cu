// The GPU back end's table, its per-device state and its DeviceRuntime functions.
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string>

#include "common/backend_table.h"
#include "gpu/launch.h"
#include "gpu/nccl.h"
#include "gpu/vendor_gemms.h"

namespace pm::gpu {
namespace {

constexpr int kMaxDevices = 64;

struct DeviceState {
  std::atomic<bool> opened{false};
  Card card{};
  char name[192] = "";
  MatrixCheck matrix{};
  bool matrix_disabled = false;
};

struct MappedMemory {
  Fault fault;
  MatrixCheck matrix;
};

DeviceState devices[kMaxDevices];
MappedMemory* mapped = nullptr;
thread_local int current_device = 0;

void report_fault() {
  constexpr const char* kArguments[] = {"",           "ids",          "expert_ids",
                                        "expert_map", "offsets",      "row_tokens",
                                        "token_rows", "positions",    "query_starts",
                                        "lengths",    "block_tables", "temperature",
                                        "top_k",      "top_p",        "repetition_penalty",
                                        "history",    "left_tokens",  "right_tokens",
                                        "read_slots", "write_slots",  "selected"};
  const Fault fault = *fault_flag().word;
  if (fault == Fault::kNone) return;
  *fault_flag().word = Fault::kNone;
  fail("%s held a value that is out of range or out of order, in this or an earlier GPU op",
       kArguments[static_cast<int>(fault)]);
}

// Calls visit(variant, name) for each of the named variants that this build has for the card.
// `names` is "all", or a list with commas. Only those are looked for, as that can load a library.
template <class Visit>
void for_each_variant(const Card& card, const std::string& names, Visit visit) {
  const auto is_named = [&](const std::string& name) {
    return names == "all" || ("," + names + ",").find("," + name + ",") != std::string::npos;
  };
#define PM_VISIT(enumerator, name, offered) \
  if (is_named(name) && (offered)) visit(Variant::enumerator, name);
  PM_FOR_EACH_VARIANT(PM_VISIT)
#undef PM_VISIT
}

// A stream that is independent of all others, even of the default one.
struct OwnStream {
  OwnStream() {
    check(PM_RUNTIME(StreamCreateWithFlags)(&stream, PM_RUNTIME(StreamNonBlocking)),
          "making a stream");
  }
  ~OwnStream() { static_cast<void>(PM_RUNTIME(StreamDestroy)(stream)); }

  Stream stream = nullptr;
};

void initialize(DeviceState& state) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (state.opened) return;
  const RelaxedCapture relaxed;
  if (!mapped) {
    void* memory = nullptr;
    check(allocate_mapped(&memory, sizeof *mapped), "allocating mapped memory");
    mapped = static_cast<MappedMemory*>(memory);
    mapped->fault = Fault::kNone;
  }
  Card& card = state.card;
  check(read_card(current_device, &card, state.name, sizeof state.name),
        "reading the GPU's properties");
  if (card.shared_bytes < MmaConfig<float, false>::kSharedBytes)
    fail("%s has too little shared memory; NVIDIA cards need sm_70 or newer", state.name);
  const char* choice = std::getenv("PADDLE_MOE_MATRIX");
  state.matrix_disabled = kHasFmaFallback && choice && std::strcmp(choice, "0") == 0;
  if (!state.matrix_disabled) {
    check_matrix_instruction(&mapped->matrix, OwnStream().stream);
    state.matrix = mapped->matrix;
  }
  if (state.matrix.wrong && !kHasFmaFallback) fail("the matrix instruction gave a wrong result");
  card.has_matrix_instruction = state.matrix.instruction > 0 && !state.matrix.wrong;
  state.opened = true;
}

const char* open_device(int32_t device) {
  return catch_errors([&] {
    if (device < 0 || device >= kMaxDevices) fail("there is no GPU %d", device);
    check(PM_RUNTIME(SetDevice)(device), "selecting the GPU");
    current_device = device;
    if (!devices[device].opened) initialize(devices[device]);
  });
}

const char* describe(char* text, size_t size) {
  return catch_errors([&] {
    const DeviceState& state = devices[current_device];
    const char* verdict = state.matrix.wrong      ? " failed its check, so plain multiply-add"
                          : state.matrix_disabled ? ", as PADDLE_MOE_MATRIX is 0"
                                                  : "";
    std::snprintf(text, size, "%s, %d lanes, %s%s", state.name, kLanes,
                  kInstructionNames[state.matrix.instruction], verdict);
  });
}

const char* list_variants(char* text, size_t size) {
  return catch_errors([&] {
    std::string list;
    for_each_variant(card(), "all",
                     [&](Variant, const char* name) { (list += list.empty() ? "" : ",") += name; });
    std::snprintf(text, size, "%s", list.c_str());
  });
}

const char* choose_variants(const char* names) {
  return catch_errors([&] {
    uint32_t bits = 0;
    for_each_variant(card(), names,
                     [&](Variant variant, const char*) { bits |= 1 << int(variant); });
    devices[current_device].card.variants = bits;
  });
}

const char* free_bytes(size_t* bytes) {
  size_t total;
  return catch_errors([&] { check(PM_RUNTIME(MemGetInfo)(bytes, &total), "reading free memory"); });
}

// `from` can be reused at once, because a copy from pageable memory is staged before it returns.
const char* upload(void* to, const void* from, size_t bytes, void* stream) {
  return catch_errors([&] {
    check(PM_RUNTIME(MemcpyAsync)(to, from, bytes, PM_RUNTIME(MemcpyHostToDevice),
                                  static_cast<Stream>(stream)),
          "a copy to the GPU");
  });
}

const char* download(void* to, const void* from, size_t bytes, void* stream) {
  return catch_errors([&] {
    check(PM_RUNTIME(MemcpyAsync)(to, from, bytes, PM_RUNTIME(MemcpyDeviceToHost),
                                  static_cast<Stream>(stream)),
          "a copy from the GPU");
    check(PM_RUNTIME(StreamSynchronize)(static_cast<Stream>(stream)), "a kernel");
  });
}

const char* synchronize(void* stream) {
  return catch_errors([&] {
    check(PM_RUNTIME(StreamSynchronize)(static_cast<Stream>(stream)), "a kernel");
    report_fault();
  });
}

// Capture uses its own stream, because the default stream cannot be captured and other threads may
// be using the caller's.
const char* capture(const char* (*enqueue)(const void*, void*), const void* context,
                    void** result) {
  return catch_errors([&] {
    struct Resources : OwnStream {
      PM_RUNTIME(Graph_t) graph = nullptr;
      ~Resources() {
        if (graph) static_cast<void>(PM_RUNTIME(GraphDestroy)(graph));
      }
    } own;
    check(PM_RUNTIME(StreamBeginCapture)(own.stream, PM_RUNTIME(StreamCaptureModeRelaxed)),
          "starting a graph");
    const char* error = enqueue(context, own.stream);
    const auto ended = PM_RUNTIME(StreamEndCapture)(own.stream, &own.graph);
    if (error) fail("%s", error);
    check(ended, "capturing a graph");
    PM_RUNTIME(GraphExec_t) executable;
    check(instantiate(&executable, own.graph), "building a graph");
    *result = executable;
  });
}

const char* launch_graph(void* graph, void* stream) {
  return catch_errors([&] {
    check(PM_RUNTIME(GraphLaunch)(static_cast<PM_RUNTIME(GraphExec_t)>(graph),
                                  static_cast<Stream>(stream)),
          "launching a graph");
    report_fault();
  });
}

void destroy_graph(void* graph) {
  static_cast<void>(PM_RUNTIME(GraphExecDestroy)(static_cast<PM_RUNTIME(GraphExec_t)>(graph)));
}

}  // namespace

FaultFlag fault_flag() { return {&mapped->fault}; }

const Card& card() { return devices[current_device].card; }

}  // namespace pm::gpu

// The tables are local statics because HIP would compile global ones for the device too.
const pm::Backend* paddle_moe_gpu_backend() {
  using namespace pm::gpu;
  static const pm::DeviceRuntime runtime{
      open_device, describe,    list_variants, choose_variants, free_bytes,
      upload,      synchronize, capture,       launch_graph,    destroy_graph,
      download,    nccl::load,  nccl::connect};
  static const pm::Backend backend = make_backend<report_fault>(&runtime);
  return &backend;
}
