// Row-wise kernels: the norms, sums and products of rows, the cap, embedding and the RoPE table.
#include <math.h>

#include "cpu/kernels/groupwise.h"

namespace pm::cpu::PM_ISA {
namespace {

// Copies one row of the table out of its panel, padded to a multiple of four bytes.
void unpack_row(const Weight& table, int64_t id, char* row) {
  const char* slab = panel_start(table, 0, id);
  const int64_t column = id % kPanelColumns, slabs = unit_count(table.format, table.inputs);
  for (int64_t s = 0; s < slabs; ++s, slab += kSlabBytes) {
    if (table.format == WeightFormat::kFloat16) {
      std::memcpy(row + s * 4, slab + column * 2, 2);
      std::memcpy(row + s * 4 + 2, slab + kSlabBytes / 2 + column * 2, 2);
    } else {
      std::memcpy(row + s * 4, slab + column * 4, 4);
    }
  }
}

// Writes quantized_width(table.inputs) floats.
void dequantize_row(const Weight& table, int64_t id, float* row) {
  const int8_t* panel = reinterpret_cast<const int8_t*>(panel_start(table, 0, id));
  const int64_t column = id % kPanelColumns, width = 4 * unit_count(table.format, table.inputs);
  const float scale = load<float>(panel + width * kPanelColumns + 4 * column);
  const bool hadamard = uses_hadamard(table.format);
  for (int64_t i = 0; i < width; ++i) {
    row[i] = scale *
             panel[hadamard ? i / 4 * kSlabBytes + 4 * column + i % 4 : i * kPanelColumns + column];
  }
  if (hadamard) hadamard_in_place(row, width, kHadamardSize);
}

void normalize(const float* x, const float* weight, float variance, int64_t width, float* out) {
  const float scale = 1 / sqrtf(variance);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats v = load_n(x + i, width - i) * scale * load_n(weight + i, width - i);
    store_n(out + i, v, width - i);
  }
}

void apply_gate(const float* x, const float* gate, int64_t width, float* out) {
  for (int64_t i = 0; i < width; i += kLanes)
    store_n(out + i, load_n(x + i, width - i) * silu(load_n(gate + i, width - i)), width - i);
}

// Near zero the exponential form would cancel, so the Taylor series takes over there.
PM_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = fma(square, splat(62.f / 2835), splat(-17.f / 315));
  series = fma(series, square, splat(2.f / 15));
  series = fma(series, square, splat(-1.f / 3));
  return square < 0.1f ? fma(series * square, x, x) : 2.f * sigmoid(2.f * x) - 1.f;
}

}  // namespace

void run(const RmsNormArgs& a, void*, void*) {
  parallel_rows(a.rows, a.width, 0, [a](int64_t row, char*) {
    const int64_t width = a.width, start = row * width;
    const float* x = static_cast<const float*>(a.x) + start;
    if (a.residual) {
      float* sum = static_cast<float*>(a.sum) + start;
      const float* residual = static_cast<const float*>(a.residual) + start;
      for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
        const Floats v = fma(load_n(x + i, left), splat(a.x_scale), load_n(residual + i, left));
        store_n(sum + i, v * a.sum_scale, left);
      }
      x = sum;
    }
    normalize(x, a.weight, sum_of_squares(x, width) / width + a.epsilon, width,
              static_cast<float*>(a.out) + start);
  });
}

void run(const LayerNormArgs& a, void*, void*) {
  parallel_rows(a.rows, a.width, 0, [&](int64_t row, char*) {
    const int64_t width = a.width;
    const float* x = static_cast<const float*>(a.x) + row * width;
    float* out = static_cast<float*>(a.out) + row * width;
    Floats sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load_n(x + i, width - i);
    const float mean = sum_lanes(sums) / width;
    for (int64_t i = 0; i < width; i += kLanes)
      store_n(out + i, load_n(x + i, width - i) - mean, width - i);
    normalize(out, a.weight, sum_of_squares(out, width) / width + a.epsilon, width, out);
    add_scaled(out, a.bias, splat(1), width, out);
  });
}

void run(const QkNormArgs& a, void*, void*) {
  parallel_rows(a.tokens, a.channels, 0, [&](int64_t token, char*) {
    for (int64_t index = 0; index < QkNormSegment::count(a); ++index) {
      const QkNormSegment part(a, index);
      const float* x = static_cast<const float*>(a.qkv) + token * a.channels + part.start;
      const int64_t head = token * (QkNormSegment::count(a) - 1) + index;
      const auto own_mean = [&] { return sum_of_squares(x, part.width) / part.whole_width; };
      if (!a.out) {
        if (part.weight) a.squares[head] = own_mean();
        continue;
      }
      float* out = static_cast<float*>(a.out) + token * a.channels + part.start;
      if (part.weight) {
        const float mean = a.squares ? a.squares[head] : own_mean();
        normalize(x, part.weight, mean + a.epsilon, part.width, out);
      } else {
        std::memcpy(out, x, part.width * sizeof(float));
      }
    }
  });
}

void run(const GatedNormArgs& a, void*, void*) {
  constexpr int64_t kWorkPerGate = 4;
  const int64_t width = a.group_dim;
  const auto normalize_group = [&](int64_t index, char* scratch) {
    const int64_t token = index / a.groups, group = index % a.groups;
    const float* x = static_cast<const float*>(a.x) + index * width;
    const float* gate =
        static_cast<const float*>(a.gate) + token * a.gate_width + a.gate_start + group * width;
    if (a.gate_first) {
      apply_gate(x, gate, width, reinterpret_cast<float*>(scratch));
      x = reinterpret_cast<float*>(scratch);
    }
    const float mean =
        a.out && a.squares ? a.squares[index] : sum_of_squares(x, width) / a.whole_dim;
    if (!a.out) {
      a.squares[index] = mean;
      return;
    }
    float* out = static_cast<float*>(a.out) + index * width;
    normalize(x, a.weight + group * a.weight_stride, mean + a.epsilon, width, out);
    if (!a.gate_first) apply_gate(out, gate, width, out);
  };
  parallel_rows(a.tokens * a.groups, width * kWorkPerGate, width * sizeof(float), normalize_group);
}

void run(const AddSharedArgs& a, void*, void*) {
  parallel_rows(a.tokens, a.width, 0, [a](int64_t token, char*) {
    const int64_t start = token * a.width;
    add_scaled(static_cast<const float*>(a.routed) + start,
               static_cast<const float*>(a.shared) + start,
               a.gate ? sigmoid(splat(a.gate[token])) : splat(1), a.width,
               static_cast<float*>(a.out) + start);
  });
}

void run(const MultiplyArgs& a, void*, void*) {
  parallel_rows(a.rows, a.width, 0, [a](int64_t row, char*) {
    const float* x = static_cast<const float*>(a.x) + row * a.width;
    const float* factors =
        static_cast<const float*>(a.factors) + row * a.factors_width + a.first_column;
    float* out = static_cast<float*>(a.out) + row * a.width;
    for (int64_t i = 0, left = a.width; left > 0; i += kLanes, left -= kLanes) {
      const Floats factor = load_n(factors + i, left);
      store_n(out + i, load_n(x + i, left) * (a.sigmoid ? sigmoid(factor) : factor), left);
    }
  });
}

void run(const SoftCapArgs& a, void*, void*) {
  constexpr int64_t kPiece = 4096, kWorkPerValue = 4;
  parallel_rows(ceil_div(a.count, kPiece), kPiece * kWorkPerValue, 0, [a](int64_t piece, char*) {
    const int64_t end = min64((piece + 1) * kPiece, a.count);
    for (int64_t i = piece * kPiece; i < end; i += kLanes) {
      const Floats x = load_n(static_cast<const float*>(a.x) + i, end - i);
      // Adding x * 0 turns an infinity into NaN, so that the cap does not hide an overflow.
      store_n(static_cast<float*>(a.out) + i, a.cap * tanh(x / a.cap) + x * 0.f, end - i);
    }
  });
}

void run(const EmbeddingArgs& a, void*, void*) {
  const Weight& table = a.table;
  check_indices("ids", a.ids, a.tokens, 0, a.vocab_size);
  const DType dtype = float_type(table.format);
  const int64_t width = table.inputs, bytes = row_bytes(table.format, width);
  parallel_rows(a.tokens, width, quantized_width(width) * sizeof(float),
                [&](int64_t token, char* scratch) {
                  const int64_t id = a.ids[token] - a.first_id;
                  float* out = static_cast<float*>(a.out) + token * width;
                  if (id < 0 || id >= table.outputs) {
                    std::memset(out, 0, width * sizeof(float));
                    return;
                  }
                  if (is_groupwise(table.format)) {
                    dequantize_groupwise_row(table, id, reinterpret_cast<float*>(scratch));
                  } else if (is_quantized(table.format)) {
                    dequantize_row(table, id, reinterpret_cast<float*>(scratch));
                  } else if (table.packed) {
                    unpack_row(table, id, scratch);
                  }
                  const char* row =
                      table.packed ? scratch : static_cast<const char*>(table.data) + id * bytes;
                  for (int64_t i = 0; i < width; i += kLanes) {
                    const Floats v = widen_n(row + i * element_bytes(dtype), dtype, width - i);
                    store_n(out + i, v * a.scale, width - i);
                  }
                });
}

void run(const RopeTableArgs& a, void*, void*) {
  constexpr int64_t kWorkPerAngle = 32;
  check_indices("positions", a.positions, a.tokens, 0, INT32_MAX);
  parallel_rows(a.tokens, a.pairs * kWorkPerAngle, 0, [&](int64_t token, char*) {
    float* row = a.table + token * 2 * a.pairs;
    for (int64_t i = 0; i < a.pairs; ++i) {
      const float angle = a.positions[token] * a.frequencies[i];
      const float cosine = cosf(angle), sine = sinf(angle);
      row[i] = cosine * a.scale;
      row[a.pairs + i] = sine * a.scale;
    }
  });
}

}  // namespace pm::cpu::PM_ISA
