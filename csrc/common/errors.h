// How a kernel's host code reports an error. Declarations only; see cpu/runtime.h for why.
#pragma once

namespace pm {

// Abandons the kernel with a printf-style message. Not for use inside a CPU task.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Called in a catch block: the exception's message, valid until this thread's next call.
const char* describe_exception();

}  // namespace pm
