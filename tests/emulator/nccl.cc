// A stand-in for NCCL, whose ranks are processes of one host. It turns into errors what the manual
// forbids and the real library would hang on: ranks that differ in a call, in whether it is
// captured, or in the capture that it came from; and a capture of a connection's first use. As in
// the real library, a wait for a dead rank never ends.
#include "gpu/nccl.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "platform.h"

namespace pm::gpu::nccl {

struct OpaqueComm {
  int rank, size;
  std::vector<int> sockets;
  std::set<int> kinds_used;
  int64_t captured_calls = 0;
};

namespace {

using Bytes = std::string;
enum Kind { kAllReduce, kReduceScatter, kAllGather, kSendAndReceive };

const char* last_error = "";

Result status(const char* error) { return error ? (last_error = error, Result(1)) : kSuccess; }

template <class Move, class Data>
void move_all(Move move, int socket, Data* data, size_t bytes) {
  for (size_t at = 0; at < bytes;) {
    const ssize_t moved = move(socket, data + at, bytes - at, MSG_NOSIGNAL);
    if (moved < 0 && errno == EINTR) continue;
    while (moved <= 0) pause();
    at += moved;
  }
}

struct Header {
  int64_t kind, capture, bytes;
};

// Sends each outgoing message that is not empty, and fills each incoming one from its rank.
const char* exchange(Comm comm, Kind kind, int64_t capture, const std::vector<Bytes>& outgoing,
                     std::vector<Bytes>& incoming) {
  std::vector<std::thread> senders;
  const char* error = nullptr;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank || outgoing[peer].empty()) continue;
    senders.emplace_back([&, peer] {
      const Header header{kind, capture, int64_t(outgoing[peer].size())};
      move_all(send, comm->sockets[peer], reinterpret_cast<const char*>(&header), sizeof header);
      move_all(send, comm->sockets[peer], outgoing[peer].data(), header.bytes);
    });
  }
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank || incoming[peer].empty()) continue;
    Header header;
    move_all(recv, comm->sockets[peer], reinterpret_cast<char*>(&header), sizeof header);
    if (header.kind != kind || size_t(header.bytes) != incoming[peer].size())
      error = "the ranks made different calls";
    if (header.capture != capture) error = "the ranks did not capture this call together";
    incoming[peer].resize(header.bytes);
    move_all(recv, comm->sockets[peer], incoming[peer].data(), header.bytes);
  }
  incoming[comm->rank] = outgoing[comm->rank];
  for (std::thread& sender : senders) sender.join();
  return error;
}

template <class Work>
Result enqueue(Comm comm, Kind kind, void* handle, Work work) {
  const auto stream = static_cast<emulated::Stream_t>(handle);
  const bool captured = emulated::is_capturing(stream);
  if (captured && !comm->kinds_used.count(kind)) return status("cannot connect during a capture");
  comm->kinds_used.insert(kind);
  const int64_t capture = captured ? ++comm->captured_calls : 0;
  return status(emulated::submit(stream, [=] { return work(capture); }));
}

size_t size_of(DataType type) { return type == kInt8 ? 1 : type == kFloat32 ? 4 : 2; }

// Each partial sum is rounded to the type, as in a ring.
void add(DataType type, const Bytes& term, Bytes& total) {
  for (size_t at = 0; at < total.size(); at += size_of(type)) {
    float sum = 0;
    for (const char* from : {term.data() + at, std::as_const(total).data() + at}) {
      uint32_t bits = 0;
      std::memcpy(&bits, from, size_of(type));
      if (type == kBFloat16) bits <<= 16;
      float value;
      std::memcpy(&value, &bits, sizeof value);
      sum += type == kFloat16 ? from_float16(bits) : value;
    }
    const uint32_t rounded = (type == kFloat16 ? to_float16_pair : to_bfloat16_pair)(sum, 0);
    std::memcpy(&total[at], type == kFloat32 ? static_cast<const void*>(&sum) : &rounded,
                size_of(type));
  }
}

Result collective(Kind kind, const void* in, void* out, size_t count, DataType type, Comm comm,
                  void* stream) {
  const size_t bytes = count * size_of(type), stride = kind == kReduceScatter ? bytes : 0;
  return enqueue(comm, kind, stream, [=](int64_t capture) -> const char* {
    std::vector<Bytes> outgoing, incoming(comm->size, Bytes(bytes, 0));
    for (int peer = 0; peer < comm->size; ++peer)
      outgoing.emplace_back(static_cast<const char*>(in) + peer * stride, bytes);
    if (const char* error = exchange(comm, kind, capture, outgoing, incoming)) return error;
    Bytes& result = incoming[0];
    for (int peer = 1; peer < comm->size; ++peer)
      kind == kAllGather ? void(result += incoming[peer]) : add(type, incoming[peer], result);
    std::memcpy(out, result.data(), result.size());
    return nullptr;
  });
}

// A send or a receive, which waits for the end of its group.
struct Message {
  const void* from;
  void* to;
  size_t bytes;
  int peer;
  Comm comm;
  void* stream;
};

thread_local int open_groups = 0;
thread_local std::vector<Message> pending;

Result post(const Message& message) {
  if (open_groups == 0) return status("a send or receive outside a group would deadlock");
  return pending.push_back(message), kSuccess;
}

Result end_group() {
  if (--open_groups > 0 || pending.empty()) return kSuccess;
  const std::vector<Message> messages = std::exchange(pending, {});
  const Comm comm = messages[0].comm;
  return enqueue(comm, kSendAndReceive, messages[0].stream, [=](int64_t capture) -> const char* {
    std::vector<Bytes> outgoing(comm->size), incoming(comm->size);
    for (const Message& m : messages) {
      if (m.from) outgoing[m.peer].assign(static_cast<const char*>(m.from), m.bytes);
      if (m.to) incoming[m.peer].resize(m.bytes);
    }
    if (const char* error = exchange(comm, kSendAndReceive, capture, outgoing, incoming))
      return error;
    for (const Message& m : messages) {
      if (m.to) incoming[m.peer].copy(static_cast<char*>(m.to), m.bytes);
    }
    return nullptr;
  });
}

// The leading zero makes the name abstract, so that it leaves no file behind.
sockaddr_un address_of(const UniqueId& id, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.60s-%d", id.bytes, rank);
  return address;
}

// Each rank calls those before it, and then answers those after it.
Comm join(const UniqueId& id, int rank, int size) {
  const Comm comm = new OpaqueComm{rank, size, std::vector<int>(size), {}};
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  sockaddr_un address = address_of(id, rank);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (bind(listener, generic, sizeof address) || listen(listener, size)) std::abort();
  for (int peer = 0; peer < rank; ++peer) {
    address = address_of(id, peer);
    comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
    while (::connect(comm->sockets[peer], generic, sizeof address)) usleep(10000);
    move_all(send, comm->sockets[peer], reinterpret_cast<const char*>(&rank), sizeof rank);
  }
  for (int answered = rank + 1; answered < size; ++answered) {
    int peer;
    const int connection = accept(listener, nullptr, nullptr);
    move_all(recv, connection, reinterpret_cast<char*>(&peer), sizeof peer);
    comm->sockets[peer] = connection;
  }
  close(listener);
  return comm;
}

}  // namespace

extern "C" {

#define DECLARE(name, Returned, ...) \
  [[gnu::visibility("default")]] Returned nccl##name(__VA_ARGS__);
PM_FOR_EACH_NCCL_FUNCTION(DECLARE)

const char* ncclGetErrorString(Result) { return last_error; }

Result ncclGetUniqueId(UniqueId* id) {
  std::snprintf(id->bytes, sizeof *id, "emulated-nccl-%d-%u", getpid(), std::random_device()());
  return kSuccess;
}

Result ncclCommInitRank(Comm* comm, int size, UniqueId id, int rank) {
  if (std::getenv("EMULATED_NO_NCCL")) return status("unhandled system error");
  return *comm = join(id, rank, size), kSuccess;
}

Result ncclGroupStart() { return ++open_groups, kSuccess; }
Result ncclGroupEnd() { return end_group(); }

Result ncclAllReduce(const void* in, void* out, size_t count, DataType type, Reduction, Comm comm,
                     void* stream) {
  return collective(kAllReduce, in, out, count, type, comm, stream);
}

Result ncclReduceScatter(const void* in, void* out, size_t count, DataType type, Reduction,
                         Comm comm, void* stream) {
  return collective(kReduceScatter, in, out, count, type, comm, stream);
}

Result ncclAllGather(const void* in, void* out, size_t count, DataType type, Comm comm,
                     void* stream) {
  return collective(kAllGather, in, out, count, type, comm, stream);
}

Result ncclSend(const void* from, size_t count, DataType type, int peer, Comm comm, void* stream) {
  return post({from, nullptr, count * size_of(type), peer, comm, stream});
}

Result ncclRecv(void* to, size_t count, DataType type, int peer, Comm comm, void* stream) {
  return post({nullptr, to, count * size_of(type), peer, comm, stream});
}

}  // extern "C"

}  // namespace pm::gpu::nccl
