// Kernels compiled by nvcc. Only the one behind torch.cuda._sleep runs; any other is a fault.
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "runtime.h"

using namespace standin;

namespace {

std::mutex& mutex = *new std::mutex;  // Note [Never destroyed]
auto& kernel_names = *new std::map<const void*, const char*>;

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} configuration;

std::string name_of(const void* function) {
  std::lock_guard lock(mutex);
  auto found = kernel_names.find(function);
  return found == kernel_names.end() ? "an unnamed kernel" : found->second;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  std::lock_guard lock(mutex);
  kernel_names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  std::string name = name_of(function);
  if (name.find("spin_kernel") == std::string::npos) {
    fault("cannot run " + name);
    return fail(take_fault());
  }
  std::chrono::nanoseconds pause(*(int64_t*)arguments[0] / 2);  // Cycles, at 2 GHz.
  submit(stream_of(stream), "sleep", [=] { std::this_thread::sleep_for(pause); });
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

}  // extern "C"
