// How a kernel's host code reports an error. Declarations only; see cpu/runtime.h for why.
#pragma once

namespace pm {

// Throws an error with a printf-style message. It must not be called inside a CPU task.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Call this in a catch block. Returns the exception's message, valid until this thread's next call.
const char* describe_exception();

}  // namespace pm
