// With NVML, torch.cuda.device_count() does not start the driver, and a later fork stays usable.
#include "device.h"

constexpr int kNotSupported = 3;

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* devices) {
  *devices = standin::device_count();
  return 0;
}

#define NVML_LACKS(name) \
  int name() { return kNotSupported; }
NVML_LACKS(nvmlDeviceGetHandleByPciBusId_v2)
NVML_LACKS(nvmlDeviceGetNvLinkRemoteDeviceType)
NVML_LACKS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NVML_LACKS(nvmlDeviceGetComputeRunningProcesses)
NVML_LACKS(nvmlSystemGetCudaDriverVersion_v2)
NVML_LACKS(nvmlDeviceGetGpuFabricInfoV)

}  // extern "C"
