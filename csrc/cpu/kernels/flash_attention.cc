// Flash attention, with the keys partitioned into spans at fixed positions. Each span gives a
// partial softmax state, and a query's states are merged in order. Prefill merges as it goes, while
// split-KV decode merges after several threads have run. The arithmetic and the bits are the same.
#include "cpu/kernels/flash_attention.h"

#include "cpu/kernels/cache_blocks.h"

namespace pm::cpu::PM_ISA {

// Tokens [first, first + count) of a sequence's queries or new keys, for every KV head.
struct FlashAttention::Job {
  const Sequence* sequence;
  int64_t first, count;
  int64_t span = -1;           // the one span to attend to, or -1 for all
  float* states = nullptr;     // output of a single-span job: one state per query head
  int64_t spans_to_merge = 0;  // nonzero only in the first job of a split query
};

namespace {

using Job = FlashAttention::Job;

static_assert(kCacheBlockTokens == kPanelColumns);
constexpr int64_t kSpanKeys = 4 * kCacheBlockTokens;
static_assert(kSpanKeys == Prefetcher::kStreams * kCacheBlockTokens);
// The number of (query, head) rows that reuse a span while it is in the CPU cache.
constexpr int64_t kJobRows = 96;
constexpr int64_t kMaxSplitSpans = 1024;

constexpr int64_t group_size(const AttentionProblem& p) { return p.heads / p.kv_heads; }

constexpr bool transposes_spans(const AttentionProblem& p) { return p.latent_dim || p.uncached; }

constexpr int64_t window_start(const AttentionProblem& p, int64_t visible_end) {
  return p.window ? max64(visible_end - p.window, 0) : 0;
}

// A softmax state is a row of unnormalised outputs, followed by the softmax max and sum.
struct StateLayout {
  explicit StateLayout(const AttentionProblem& p)
      : v_dim(p.values.head_dim),
        max_at(round_up(v_dim, kLanes)),
        sum_at(max_at + 1),
        size(max_at + kLanes) {}

  void merge(float* into, const float* span) const {
    const float new_max = into[max_at] > span[max_at] ? into[max_at] : span[max_at];
    const Floats factors = exp2(Floats{into[max_at] - new_max, span[max_at] - new_max});
    const Floats old_factor = splat(factors[0]), span_factor = splat(factors[1]);
    for (int64_t i = 0; i < max_at; i += kLanes) {
      store(into + i, fma(load(span + i), span_factor, load(into + i) * old_factor));
    }
    into[sum_at] = into[sum_at] * factors[0] + span[sum_at] * factors[1];
    into[max_at] = new_max;
  }

  int64_t v_dim, max_at, sum_at, size;
};

struct Scratch {
  Scratch(Arena& arena, const AttentionProblem& p) {
    const int64_t rows = queries_per_job(p) * group_size(p), state_size = StateLayout(p).size;
    queries = arena.alloc<float>(rows * p.keys.head_dim);
    states = arena.alloc<float>(rows * state_size);
    span_states = arena.alloc<float>(kMaxTileRows * state_size);
    scores = arena.alloc<float>(kMaxTileRows * kSpanKeys);
    staging =
        arena.alloc<char>(kCacheBlockTokens * max64(p.keys.head_dim, state_size) * sizeof(float));
    span_keys = arena.alloc<char>(
        transposes_spans(p) ? kSpanKeys * p.keys.head_dim * element_bytes(p.keys.dtype) : 0);
    gathered =
        arena.alloc<char>(p.sparse ? kSpanKeys / kCacheBlockTokens * block_bytes(p.keys) : 0);
  }
  float *queries, *states, *span_states, *scores;
  char* staging;    // keys before they are transposed, or values padded to whole vectors
  char* span_keys;  // one span of transposed keys, if transposes_spans()
  char* gathered;   // one span of selected keys, as cache blocks
};

char* block_of(const AttentionProblem& p, const KvCache& cache, const Sequence& sequence,
               int64_t position, int64_t kv_head) {
  const int64_t block = sequence.blocks[position / kCacheBlockTokens];
  return static_cast<char*>(cache.data) + (block * p.kv_heads + kv_head) * block_bytes(cache);
}

void copy_scaled(const float* x, int64_t width, float scale, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store_n(out + i, load_n(x + i, width - i) * scale, width - i);
  }
}

void hadamard_if_int8(const AttentionProblem& p, float* x, int64_t width) {
  if (p.keys.quant_mode == KvQuantMode::kInt8)
    hadamard_in_place(x, width, key_hadamard_size(p.keys.head_dim, p.latent_dim));
}

// A sink joins the softmax only here, so it counts once however the keys were split.
void write_output(const AttentionProblem& p, const float* state, int64_t row, int64_t head) {
  const StateLayout layout(p);
  float sum = state[layout.sum_at];
  if (p.sinks) sum += exp2(splat(p.sinks[head] * kLog2E - state[layout.max_at]))[0];
  float* out = p.out + (row * p.heads + head) * layout.v_dim;
  copy_scaled(state, layout.v_dim, 1 / sum, out);
  hadamard_if_int8(p, out, p.latent_dim);
}

// Appends the job's keys and values to the cache. The job's tokens all lie in one block.
void write_cache(const AttentionProblem& p, const Job& job, int64_t kv_head, const Scratch& s) {
  const Sequence& sequence = *job.sequence;
  const int64_t position = sequence.length - sequence.new_keys + job.first;
  const int64_t slot = position % kCacheBlockTokens, first_row = sequence.first_key + job.first;
  char* keys = block_of(p, p.keys, sequence, position, kv_head);
  char* key_rows = p.latent_dim ? keys + slot * token_bytes(p.keys) : s.staging;
  for (int64_t i = 0; i < job.count; ++i) {
    prepare_head(p, p.k_latent, p.k, first_row + i, kv_head, 1, s.queries);
    write_cache_row(s.queries, p.keys, key_rows + i * token_bytes(p.keys), keys, slot + i);
  }
  if (p.latent_dim) return;
  transpose_keys(p.keys, key_rows, job.count, slot, keys);
  if (!p.values.data) return;
  char* values = block_of(p, p.values, sequence, position, kv_head);
  for (int64_t i = 0; i < job.count; ++i) {
    write_cache_row(p.v.data + (first_row + i) * p.v.stride + kv_head * p.values.head_dim, p.values,
                    values + (slot + i) * token_bytes(p.values), values, slot + i);
  }
}

// Consecutive query heads of one KV head.
struct Heads {
  int64_t first, count;
};

// Computes attention for one job's queries and some heads.
class HeadAttention {
 public:
  HeadAttention(const AttentionProblem& p, const Job& job, Heads heads, const Scratch& scratch)
      : p_(p),
        job_(job),
        sequence_(*job.sequence),
        first_head_(heads.first),
        kv_head_(heads.first / group_size(p)),
        s_(scratch),
        layout_(p),
        group_(heads.count),
        rows_(job.count * group_) {}

  void run() {
    for (int64_t r = 0; r < rows_; ++r) {
      prepare_head(p_, p_.q_latent, p_.q, token_row(r), head(r), p_.scale * kLog2E,
                   s_.queries + r * p_.keys.head_dim);
    }
    const bool split = job_.span >= 0;
    float* states = split ? job_.states + first_head_ * layout_.size : s_.states;
    const int64_t begin = (split ? job_.span : first_key(0) / kSpanKeys) * kSpanKeys;
    end_ = min64(split ? begin + kSpanKeys : INT64_MAX, visible_keys(rows_ - 1));
    for (int64_t start = begin; start < end_; start += kSpanKeys) {
      if (p_.sparse) gather_span(start);
      if (transposes_spans(p_)) transpose_span(start);
      for (int64_t first = 0; first < rows_; first += kMaxTileRows) {
        const int rows = min64(kMaxTileRows, rows_ - first);
        float* tile_states = states + first * layout_.size;
        attend_span(first, rows, start, start == begin ? tile_states : s_.span_states);
        for (int r = 0; r < rows && start > begin; ++r) {
          if (!sees_span(first + r, start)) continue;
          layout_.merge(tile_states + r * layout_.size, s_.span_states + r * layout_.size);
        }
      }
    }
    for (int64_t r = 0; r < rows_ && !split; ++r) {
      write_output(p_, states + r * layout_.size, token_row(r), head(r));
    }
  }

 private:
  int64_t token_row(int64_t r) const { return sequence_.first_query + job_.first + r / group_; }
  int64_t head(int64_t r) const { return first_head_ + r % group_; }

  int64_t visible_keys(int64_t r) const {
    if (!p_.causal) return sequence_.length;
    return sequence_.length - sequence_.queries + job_.first + r / group_ + 1;
  }

  int64_t first_key(int64_t r) const { return window_start(p_, visible_keys(r)); }

  bool sees_span(int64_t r, int64_t start) const {
    return start < visible_keys(r) && first_key(r) < start + kSpanKeys;
  }

  const KvCache& value_cache() const { return p_.latent_dim ? p_.keys : p_.values; }

  const char* uncached_row(Rows rows, const KvCache& cache, int64_t position) const {
    return reinterpret_cast<const char*>(
        rows.data + (sequence_.first_key + position) * rows.stride + kv_head_ * cache.head_dim);
  }

  void gather_span(int64_t start) const {
    constexpr int64_t kKeysAhead = 4;
    const KvCache& cache = p_.keys;
    const int64_t bytes = token_bytes(cache), end = min64(start + kSpanKeys, end_);
    const auto source = [&](int64_t key) {
      return block_of(p_, cache, sequence_, sequence_.selected[key], 0);
    };
    const auto slot = [&](int64_t key) { return sequence_.selected[key] % kCacheBlockTokens; };
    for (int64_t key = start; key < end; ++key) {
      const int64_t ahead = min64(key + kKeysAhead, end - 1);
      prefetch<2>(uintptr_t(source(ahead) + slot(ahead) * bytes), bytes);
      copy_cache_row(cache, source(key), slot(key), block(cache, key), key % kCacheBlockTokens);
    }
  }

  void transpose_span(int64_t start) const {
    for (int64_t key = 0; key < min64(kSpanKeys, end_ - start); key += kCacheBlockTokens) {
      if (p_.uncached) {
        transpose_to_slabs(uncached_row(p_.k, p_.keys, start + key), p_.k.stride * sizeof(float),
                           min64(kCacheBlockTokens, end_ - start - key), token_bytes(p_.keys),
                           WeightFormat::kFloat32, 0, span_keys(key));
        continue;
      }
      // Whole vectors of keys transpose fastest. The scores of the extra keys are masked later.
      const int64_t count = round_up(min64(kCacheBlockTokens, end_ - start - key), kLanes);
      transpose_latents(p_.keys, block(p_.keys, start + key), count, s_.staging, span_keys(key));
    }
  }

  char* span_keys(int64_t key) const {
    return s_.span_keys + key * p_.keys.head_dim * element_bytes(p_.keys.dtype);
  }

  // Multiplies each row's scores or probabilities by the per-token scales of a quantised block.
  void apply_scales(const KvCache& cache, int rows, int64_t start, int64_t key,
                    int64_t keys) const {
    if (!is_quantized(cache)) return;
    const float* scales = scales_of(cache, block(cache, start + key));
    for (int r = 0; r < rows; ++r) {
      float* scores = s_.scores + r * kSpanKeys + key;
      for (int64_t i = 0; i < min64(kCacheBlockTokens, keys - key); i += kLanes)
        store(scores + i, load(scores + i) * load(scales + i));
    }
  }

  char* block(const KvCache& cache, int64_t position) const {
    if (p_.sparse)
      return s_.gathered + position % kSpanKeys / kCacheBlockTokens * block_bytes(cache);
    return block_of(p_, cache, sequence_, position, kv_head_);
  }

  struct SpanBlocks {
    const char* starts[Prefetcher::kStreams];
    int64_t bytes;

    // One GEMM runs per block of keys [skipped, keys), and each prefetches an equal part of these.
    Prefetcher prefetcher(int rows, int64_t key, int64_t skipped, int64_t keys) const {
      const int64_t part =
          round_up(bytes / ceil_div(keys - skipped, kCacheBlockTokens), kCacheLine);
      const int64_t at = (key - skipped) / kCacheBlockTokens * part;
      return {starts, at, at + part,
              tile_bursts<Float32Traits>(rows, kPanelColumns, kCacheBlockTokens)};
    }
  };

  // Only a job's first tile misses the CPU cache, so only it prefetches. A split job prefetches
  // past its own span, because the thread's next task is usually the next span.
  SpanBlocks blocks_to_prefetch(int64_t first, const KvCache& cache, int64_t start) const {
    const int64_t last = visible_keys(rows_ - 1) - 1;
    if (first > 0 || start > last || p_.uncached || p_.sparse) return {};
    SpanBlocks span{{}, block_bytes(cache)};
    for (int i = 0; i < Prefetcher::kStreams; ++i) {
      span.starts[i] = block(cache, min64(start + i * kCacheBlockTokens, last));
    }
    return span;
  }

  void attend_span(int64_t first, int rows, int64_t start, float* states) const {
    const int64_t keys = min64(kSpanKeys, visible_keys(first + rows - 1) - start);
    if (keys <= 0) return;
    // Blocks before every row's window are not read: they may have been freed and reused. The last
    // block is never skipped, so that the states are always written.
    const int64_t skipped =
        max64(min64(first_key(first) - start, keys - 1), 0) / kCacheBlockTokens * kCacheBlockTokens;
    compute_scores(first, rows, start, skipped, keys);
    for (int r = 0; r < rows; ++r) {
      float* scores = s_.scores + r * kSpanKeys;
      const int64_t padded = round_up(keys, kLanes);
      const int64_t visible = max64(visible_keys(first + r) - start, 0);
      for (int64_t i = 0, n = min64(first_key(first + r) - start, keys); i < n; ++i)
        scores[i] = -kInfinity;
      for (int64_t i = min64(visible, keys); i < padded; ++i) scores[i] = -kInfinity;
      float* state = states + r * layout_.size;
      state[layout_.max_at] = max_of(scores, padded);
      const float shift = sees_span(first + r, start) ? state[layout_.max_at] : 0;
      state[layout_.sum_at] = exp2_and_sum(scores, padded, shift, 1, scores);
    }
    multiply_values(first, rows, start, skipped, keys, states);
  }

  void compute_scores(int64_t first, int rows, int64_t start, int64_t skipped, int64_t keys) const {
    TileGemm gemm{};
    gemm.rows = rows;
    for (int r = 0; r < rows; ++r) {
      gemm.x[r] = reinterpret_cast<const char*>(s_.queries + (first + r) * p_.keys.head_dim);
    }
    const KvQuantMode quant_mode = p_.latent_dim ? KvQuantMode::kNone : p_.keys.quant_mode;
    gemm.step_bytes =
        kCacheBlockTokens * (quant_mode == KvQuantMode::kNone ? element_bytes(p_.keys.dtype) : 1);
    gemm.words = p_.keys.head_dim;
    gemm.out_stride = kSpanKeys;
    const SpanBlocks next =
        blocks_to_prefetch(first, value_cache(), start + (p_.latent_dim ? kSpanKeys : 0));
    for (int64_t key = skipped; key < keys; key += kCacheBlockTokens) {
      gemm.panel = transposes_spans(p_) ? span_keys(key) : block(p_.keys, start + key);
      gemm.columns = min64(kCacheBlockTokens, keys - key);
      gemm.out = s_.scores + key;
      gemm_cache_block(quant_mode, p_.keys.dtype, gemm, next.prefetcher(rows, key, skipped, keys));
      apply_scales(p_.keys, rows, start, key, keys);
    }
  }

  void multiply_values(int64_t first, int rows, int64_t start, int64_t skipped, int64_t keys,
                       float* states) const {
    const KvCache& cache = value_cache();
    const int64_t element = token_bytes(cache) / cache.head_dim;
    // The tile reads whole vectors, and the stride of uncached rows would thrash the CPU cache.
    const bool copied = layout_.v_dim % kLanes || p_.uncached;
    const int64_t stride = p_.uncached ? p_.v.stride * sizeof(float) : token_bytes(cache);
    TileGemm gemm{};
    gemm.rows = rows;
    gemm.step_bytes = copied ? layout_.max_at * element : token_bytes(cache);
    gemm.columns = layout_.v_dim;
    gemm.out = states;
    gemm.out_stride = layout_.size;
    const SpanBlocks next = blocks_to_prefetch(first, p_.keys, start + kSpanKeys);
    for (int64_t key = skipped; key < keys; key += kCacheBlockTokens) {
      for (int r = 0; r < rows; ++r) {
        gemm.x[r] = reinterpret_cast<const char*>(s_.scores + r * kSpanKeys + key);
      }
      gemm.panel = p_.uncached ? uncached_row(p_.v, cache, start + key) : block(cache, start + key);
      gemm.words = min64(kCacheBlockTokens, keys - key);
      gemm.accumulate = key > skipped;
      if (copied) {
        constexpr int64_t kRowsAhead = 8;
        if (layout_.v_dim % kLanes) std::memset(s_.staging, 0, gemm.words * gemm.step_bytes);
        for (int64_t i = 0; i < gemm.words; ++i) {
          const char* row = gemm.panel + i * stride;
          if (key + i + kRowsAhead < keys)
            prefetch<2>(uintptr_t(row) + kRowsAhead * stride, token_bytes(cache));
          std::memcpy(s_.staging + i * gemm.step_bytes, row, layout_.v_dim * element);
        }
        gemm.panel = s_.staging;
      }
      apply_scales(cache, rows, start, key, keys);
      gemm_cache_block(cache.quant_mode, cache.dtype, gemm,
                       next.prefetcher(rows, key, skipped, keys));
    }
  }

  const AttentionProblem& p_;
  const Job& job_;
  const Sequence& sequence_;
  const int64_t first_head_, kv_head_;
  const Scratch& s_;
  const StateLayout layout_;
  const int64_t group_, rows_;
  int64_t end_ = 0;
};

// MLA has one KV head, so its query heads are divided if there are fewer jobs than threads.
int64_t heads_per_task(const AttentionProblem& p, int64_t jobs) {
  if (!p.latent_dim || jobs >= thread_count()) return group_size(p);
  const int64_t parts = thread_count() / max64(jobs, 1);
  return max64(round_up(ceil_div(p.heads, parts), kMaxTileRows), 2 * kMaxTileRows);
}

void merge_split_spans(const AttentionProblem& p, const Job& first_span, int64_t head) {
  const StateLayout layout(p);
  const Sequence& sequence = *first_span.sequence;
  float* state = first_span.states + head * layout.size;
  for (int64_t span = 1; span < first_span.spans_to_merge; ++span) {
    layout.merge(state, state + span * p.heads * layout.size);
  }
  write_output(p, state, sequence.first_query, head);
}

}  // namespace

void prepare_head(const AttentionProblem& p, Rows latents, Rows heads, int64_t row, int64_t head,
                  float scale, float* out) {
  const int64_t pairs = p.rope_pairs, width = p.keys.head_dim - p.latent_dim;
  copy_scaled(latents.data + row * latents.stride + head * p.latent_dim, p.latent_dim, scale, out);
  out += p.latent_dim;
  const float* x = heads.data + row * heads.stride + head * width;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const float* angles = p.rope + row * 2 * pairs;
    const int64_t n = pairs - i;
    const Floats cosine = load_n(angles + i, n), sine = load_n(angles + pairs + i, n);
    const Floats a = load_n(x + i, n), b = load_n(x + pairs + i, n);
    store_n(out + i, (a * cosine - b * sine) * scale, n);
    store_n(out + pairs + i, (b * cosine + a * sine) * scale, n);
  }
  copy_scaled(x + 2 * pairs, width - 2 * pairs, scale, out + 2 * pairs);
  hadamard_if_int8(p, out - p.latent_dim, p.keys.head_dim);
}

int64_t queries_per_job(const AttentionProblem& p) { return ceil_div(kJobRows, group_size(p)); }

FlashAttention::FlashAttention(Arena& arena, const AttentionProblem& p, int64_t sequences,
                               int64_t query_rows, int64_t key_rows, int64_t max_length)
    : sequence_count_(sequences),
      max_split_spans_(min64(kMaxSplitSpans, sequences * ceil_div(max_length, kSpanKeys))),
      sequences_(arena.alloc<Sequence>(sequences)),
      writes_(arena.alloc<Job>(2 * sequences + key_rows / kCacheBlockTokens)),
      jobs_(arena.alloc<Job>(sequences + query_rows / queries_per_job(p) + max_split_spans_)),
      span_states_(arena.alloc<float>(max_split_spans_ * p.heads * StateLayout(p).size)) {}

void FlashAttention::write_caches(const AttentionProblem& p) const {
  int64_t writes = 0;
  for (const Sequence* s = sequences_; s < sequences_ + sequence_count_; ++s) {
    for (int64_t first = 0, count; first < s->new_keys; first += count) {
      const int64_t slot = (s->length - s->new_keys + first) % kCacheBlockTokens;
      count = min64(kCacheBlockTokens - slot, s->new_keys - first);
      writes_[writes++] = {s, first, count};
    }
  }
  parallel_for(p.kv_heads * writes, bytes_of<Scratch>(p), [&](int64_t task, char* scratch) {
    write_cache(p, writes_[task / p.kv_heads], task % p.kv_heads, lay_out<Scratch>(scratch, p));
  });
}

void FlashAttention::run(const AttentionProblem& p) const {
  if (!p.read_only) write_caches(p);
  constexpr int64_t kTasksPerThread = 8;
  int64_t attending = 0, jobs = 0, split_spans = 0;
  for (int64_t s = 0; s < sequence_count_; ++s) attending += sequences_[s].queries > 0;
  const bool too_few_tasks = attending * p.kv_heads < kTasksPerThread * thread_count();
  for (const Sequence* s = sequences_; s < sequences_ + sequence_count_; ++s) {
    const int64_t first_span = window_start(p, s->length) / kSpanKeys;
    const int64_t spans = ceil_div(s->length, kSpanKeys) - first_span;
    if (too_few_tasks && s->queries == 1 && spans > 1 && split_spans + spans <= max_split_spans_) {
      for (int64_t span = 0; span < spans; ++span) {
        float* states = span_states_ + split_spans++ * p.heads * StateLayout(p).size;
        jobs_[jobs++] = {s, 0, 1, first_span + span, states, span == 0 ? spans : 0};
      }
      continue;
    }
    for (int64_t first = 0; first < s->queries; first += queries_per_job(p)) {
      jobs_[jobs++] = {s, first, min64(queries_per_job(p), s->queries - first)};
    }
  }

  const int64_t task_heads = heads_per_task(p, jobs);
  const int64_t tasks = ceil_div(p.heads, task_heads) * jobs;
  parallel_for(tasks, bytes_of<Scratch>(p), [&](int64_t task, char* scratch) {
    const int64_t first = task / jobs * task_heads;
    const Heads heads{first, min64(task_heads, p.heads - first)};
    HeadAttention(p, jobs_[task % jobs], heads, lay_out<Scratch>(scratch, p)).run();
  });
  if (split_spans == 0) return;
  parallel_rows(p.heads, split_spans * p.values.head_dim, 0, [&](int64_t head, char*) {
    for (const Job* job = jobs_; job < jobs_ + jobs; ++job) {
      if (job->spans_to_merge) merge_split_spans(p, *job, head);
    }
  });
}

}  // namespace pm::cpu::PM_ISA
