// Devices, their properties, and the contexts that the process opens on them.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstring>

#include "runtime.h"

using namespace standin;

namespace {

constexpr int kVersion = 13000;
std::atomic<unsigned> contexts;  // A bit for each device.
bool forked;
thread_local int current;
thread_local bool bound;  // Whether this thread has a current context.

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMultiProcessorCount: return 2;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 48 << 10;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 64;
    default: return 0;
  }
}

CUresult not_provided() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int standin::current_device() { return current; }

bool standin::started() {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return registered == 0 && !forked;
}

bool standin::open_context() {
  if (!started()) return false;
  bound = true;
  contexts |= 1u << current;
  return true;
}

extern "C" {

unsigned standin_contexts() { return contexts; }

// The runtime.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* devices) {
  if (!started()) return fail(cudaErrorInitializationError);
  *devices = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (!started()) return fail(cudaErrorInitializationError);
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current = device;
  if (!open_context()) return fail(cudaErrorInitializationError);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (!started()) return fail(cudaErrorInitializationError);
  *p = {};
  strcpy(p->name, "Stand-in (not a GPU)");
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = p->maxThreadsPerBlock;
  p->totalGlobalMem = capacity();
  p->l2CacheSize = 1 << 20;
  p->pciBusID = device + 1;
  p->uuid.bytes[0] = device + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (!open_context()) return fail(cudaErrorInitializationError);
  return synchronize(clock_of_device(current));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (!*function) *function = (void*)not_provided;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver. A context is its device + 1.

CUresult cuInit(unsigned) { return started() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* devices) { return CUresult(cudaGetDeviceCount(devices)); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  contexts |= 1u << device;
  *context = CUcontext(uintptr_t(device + 1));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CUcontext(uintptr_t(bound ? current + 1 : 0));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return CUresult(cudaSetDevice(uintptr_t(context) - 1)); }
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return bound ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetLimit(size_t*, CUlimit) { return not_provided(); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return not_provided(); }
}  // extern "C"
