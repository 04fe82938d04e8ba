// A stand-in for the CUDA driver, behind the real launcher. A module's image is the path of a host library.
#include <cuda.h>
#include <dlfcn.h>

#include <mutex>

#include "state.h"

namespace {

std::mutex mutex;
std::map<CUfunction, unsigned> shared_limits;
thread_local std::string last_failure;

}  // namespace

extern "C" {

// Tests set these.
int emulated_capability = 90, emulated_driver_version = 13000;

CUresult cuDriverGetVersion(int* version) { return *version = emulated_driver_version, CUDA_SUCCESS; }

// Each kind of GPU has a context of its own.
CUresult cuStreamGetCtx(CUstream, CUcontext* context) {
  return *context = reinterpret_cast<CUcontext>(long(emulated_capability)), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? emulated_capability / 10 : emulated_capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_LAUNCH_FAILED ? last_failure.c_str() : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = static_cast<CUfunction>(dlsym(module, name));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int bytes) {
  std::scoped_lock lock(mutex);
  shared_limits[function] = bytes;
  return bytes <= 227 * 1024 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  std::scoped_lock lock(mutex);
  const bool has_cluster = config->numAttrs && config->attrs[0].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  const unsigned cluster = has_cluster ? config->attrs[0].value.clusterDim.x : 1;
  if (config->gridDimX == 0 || config->gridDimX % cluster || cluster > 2 || config->blockDimX % 32 ||
      config->blockDimX > 1024 || config->sharedMemBytes > shared_limits[function]) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  last_failure = emulator::launch(reinterpret_cast<void (*)(jaxconv::Parameter)>(function),
                                  *static_cast<jaxconv::Parameter*>(parameters[0]), config->gridDimX, config->blockDimX,
                                  cluster, config->sharedMemBytes);
  return last_failure.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}
}
