// The last error of each thread.
#include <dlfcn.h>

#include <utility>

#include "runtime.h"

using namespace standin;

namespace {

constexpr cudaError_t kFault = cudaErrorLaunchFailure;  // Its text is that of the last fault.
thread_local cudaError_t last_error;
thread_local char last_fault[1000];

}  // namespace

cudaError_t standin::fail(cudaError_t error) {
  last_error = error;
  return error;
}

cudaError_t standin::fail(const std::string& why) {
  snprintf(last_fault, sizeof last_fault, "stand-in: %s", why.c_str());
  return fail(kFault);
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) {
  static auto* real = (decltype(&cudaGetErrorString))dlsym(dlopen("libcudart.so.13", RTLD_LAZY), "cudaGetErrorString");
  return error == kFault ? last_fault : real(error);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

}  // extern "C"
