// The CPU back end's public interface: its kernel table, its ISA and its thread count.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime.h"
#include "kernels.h"

namespace pm::cpu {

constexpr int kMaxThreads = 1024;

const Backend& backend();

// Returns the ISAs that were built and that this processor can run, slowest first.
std::vector<std::string> available_isas();
std::string current_isa();
void select_isa(const std::string& name);

void set_thread_count(int threads);

}  // namespace pm::cpu
