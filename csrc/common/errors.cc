#include "common/errors.h"

#include <cstdarg>
#include <cstdio>
#include <new>
#include <stdexcept>

namespace pm {

void fail(const char* format, ...) {
  char message[256];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

const char* describe_exception() {
  thread_local char message[256];
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}

}  // namespace pm
