// Device memory, pinned host memory, and copies between them.
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

using namespace standin;

namespace {

std::mutex& mutex = *new std::mutex;  // Note [Never destroyed]
auto& pinned = *new std::map<const char*, size_t>;

bool is_pageable(const void* address) { return device_of(address) < 0 && !is_pinned(address); }

}  // namespace

bool standin::is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  auto next = pinned.upper_bound((const char*)address);
  if (next == pinned.begin()) return false;
  auto [start, size] = *std::prev(next);
  return address < start + size;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  count("malloc");
  *address = allocate(current_device(), size);
  return *address ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  if (!address) return cudaSuccess;
  cudaError_t error = synchronize(clock_of_device(device_of(address)));
  return release(address) ? error : fail(cudaErrorInvalidValue);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  *total = capacity();
  *free = *total - used(current_device());
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  std::lock_guard lock(mutex);
  pinned[(char*)address] = size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  std::lock_guard lock(mutex);
  return pinned.erase((char*)address) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  count("host alloc");
  if (posix_memalign(address, 4096, size)) return fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*address, size, flags);
}

cudaError_t cudaFreeHost(void* address) {
  await(clock_of_device(current_device()));
  cudaError_t error = cudaHostUnregister(address);
  free(address);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  *found = {};
  found->device = device_of(address);
  found->type = found->device >= 0   ? cudaMemoryTypeDevice
                : is_pinned(address) ? cudaMemoryTypeHost
                                     : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  count("copy");
  Stream& stream = stream_of(handle);
  std::shared_ptr<std::string> staged;  // Pageable memory is read at once, and pinned memory later.
  if (is_pageable(from)) {
    staged = std::make_shared<std::string>((const char*)from, size);
    from = staged->data();
  }
  run_or_submit(stream, "memcpy", [staged, size, to = backing(to), from = backing(from)] {
    touch(from, size, false);
    touch(to, size, true);
    memmove(to, from, size);
  });
  if (is_pageable(to)) {
    count("blocking copy");
    Clock copied = clock_of(stream);
    await(copied);
    learn(copied);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  run_or_submit(stream_of(stream), "memset", [=, to = backing(to)] {
    touch(to, size, true);
    memset(to, value, size);
  });
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  *(CUdeviceptr*)value = address;
  return device_of((void*)address) >= 0 || is_pinned((void*)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
