// Runs the CPU kernels on behalf of a process of another architecture. The two share a mapped file.
// Each line of stdin is a request, and each line of stdout is an answer.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

#include "cpu/backend.h"

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  void* memory =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  pm::cpu::set_thread_count(2);
  const pm::Backend& backend = pm::cpu::backend();
  std::cout << pm::cpu::current_isa() << " " << reinterpret_cast<uintptr_t>(memory) << std::endl;
  std::string request;
  for (uint64_t a, b; std::cin >> request >> a >> b;) {
    if (request == "size") {
      std::cout << backend.packed_bytes(reinterpret_cast<const pm::Weight*>(a)) << std::endl;
      continue;
    }
    pm::Kernel<void> kernel;
    std::memcpy(&kernel, reinterpret_cast<const char*>(&backend) + a, sizeof kernel);
    const void* args = reinterpret_cast<const void*>(b);
    void* workspace = std::aligned_alloc(64, kernel.workspace_bytes(args) / 64 * 64 + 64);
    const char* error = kernel.run(args, workspace, nullptr);
    std::free(workspace);
    std::cout << (error ? error : "") << std::endl;
  }
}
