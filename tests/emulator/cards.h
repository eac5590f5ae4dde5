// The emulated cards' memory, which only work on a stream can read or write, and counts of what the
// host asks of them. Paddle's plug-in links to these.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)

namespace pm::gpu::emulated {

constexpr int kCards = 2;
constexpr size_t kCardBytes = size_t{300} << 20;

// As with CUDA, each thread has a current card, which Paddle and the kernels' runtime share.
int& current_card();

// Returns memory that holds NaN, or null if the card is full.
void* allocate(int card, size_t bytes);
void deallocate(int card, void* memory);
size_t allocated_bytes(int card);
bool is_on_a_card(const void* address);

// A card's memory is accessible only while one of these exists. Any other access is a segmentation
// fault, as it is on a real card.
class Access {
 public:
  explicit Access(int card);
  ~Access();
  Access(const Access&) = delete;

 private:
  int card_;
};

// device.py has the same fields, and describes them.
struct Counts {
  int64_t read_backs, blocking_uploads, async_uploads, synchronizations, launches, graph_launches,
      busy_blocks;
};

}  // namespace pm::gpu::emulated

extern "C" pm::gpu::emulated::Counts emulated_counts;

#pragma GCC visibility pop
