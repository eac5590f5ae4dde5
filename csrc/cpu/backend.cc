// Selects one of the per-ISA builds of the kernels. This file is compiled for the baseline ISA.
#include "cpu/backend.h"

#ifdef PM_HAS_NEON
#include <sys/auxv.h>
#endif

#include <atomic>
#include <stdexcept>

namespace pm::cpu {

namespace portable {
extern const Backend kBackend;
}
namespace neon {
extern const Backend kBackend;
}
namespace avx2 {
extern const Backend kBackend;
}
namespace avx512 {
extern const Backend kBackend;
}

namespace {

struct Variant {
  const char* name;
  const Backend* backend;
};

std::vector<Variant> runnable_variants() {
  std::vector<Variant> variants{{"portable", &portable::kBackend}};
#ifdef PM_HAS_NEON
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) variants.push_back({"neon", &neon::kBackend});
#endif
#ifdef PM_HAS_AVX2
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    variants.push_back({"avx2", &avx2::kBackend});
  }
#endif
#ifdef PM_HAS_AVX512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    variants.push_back({"avx512", &avx512::kBackend});
  }
#endif
  return variants;
}

const std::vector<Variant> variants = runnable_variants();
std::atomic<Variant const*> selected{&variants.back()};

}  // namespace

bool hardware_prefetch_is_faster() {
#ifdef PM_HAS_AVX2
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const Backend& backend() { return *selected.load()->backend; }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Variant& variant : variants) names.emplace_back(variant.name);
  return names;
}

std::string current_isa() { return selected.load()->name; }

void select_isa(const std::string& name) {
  std::string choices;
  for (const Variant& variant : variants) {
    if (name == variant.name) {
      selected = &variant;
      return;
    }
    choices += std::string(choices.empty() ? "" : ", ") + variant.name;
  }
  throw std::invalid_argument("isa '" + name + "' is not available here; choose from " + choices);
}

}  // namespace pm::cpu
