// The CUDA driver, opened at first use so that the module imports on any machine.
#pragma once

#include <cuda.h>

#include <string>

namespace jaxconv {

#define JAXCONV_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetDevice)                 \
  X(cuCtxPopCurrent_v2)             \
  X(cuCtxPushCurrent_v2)            \
  X(cuDeviceGetAttribute)           \
  X(cuDriverGetVersion)             \
  X(cuFuncSetAttribute)             \
  X(cuGetErrorString)               \
  X(cuLaunchKernelEx)               \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuStreamGetCtx)                 \
  X(cuTensorMapEncodeIm2col)        \
  X(cuTensorMapEncodeTiled)

struct Driver {
  // Throws std::runtime_error if the library is missing or older than `least_version` (1000 * major + 10 * minor).
  Driver(const std::string& library, int least_version);

  // Throws std::runtime_error unless `status` is success.
  void check(CUresult status, const char* action) const;

#define JAXCONV_DECLARE(name) decltype(&::name) name;
  JAXCONV_DRIVER_FUNCTIONS(JAXCONV_DECLARE)
#undef JAXCONV_DECLARE

  int version = 0;
};

// Makes a stream's context current for a scope.
class ContextScope {
 public:
  ContextScope(const Driver& driver, CUstream stream);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  CUcontext context() const { return context_; }

 private:
  const Driver& driver_;
  CUcontext context_;
};

}  // namespace jaxconv
