// The driver's modules and launches, which Triton uses. Its kernels run from their PTX.
#include "ptx.h"
#include "runtime.h"

using namespace standin;

namespace {

struct Function {
  int device;
  const ptx::Kernel* kernel;
  std::string name;
};

}  // namespace

extern "C" {

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) try {
  *module = (CUmodule) new Function{current_device(), ptx::load(cubin), ""};
  return CUDA_SUCCESS;
} catch (const std::exception& error) {
  fault(std::string("cannot load PTX: ") + error.what());
  return CUresult(fail(take_fault()));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ((Function*)module)->name = name;
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction handle, void** arguments, void**) {
  const Function& function = *(Function*)handle;
  Stream& stream = stream_of(launch->hStream);
  if (function.device != stream.device) return CUDA_ERROR_INVALID_HANDLE;
  count("triton");
  submit(stream, function.name, [&function, c = *launch, values = ptx::copy_arguments(*function.kernel, arguments)] {
    ptx::run(*function.kernel, {c.gridDimX, c.gridDimY, c.gridDimZ}, c.blockDimX, c.sharedMemBytes, values);
  });
  return CUDA_SUCCESS;
}

}  // extern "C"
