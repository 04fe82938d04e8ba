#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jaxconv {

Driver::Driver(const std::string& library, int least_version) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) throw std::runtime_error(std::string("cannot open the NVIDIA driver; install it: ") + dlerror());

  bool complete = true;
#define JAXCONV_LOOK_UP(name) complete &= (name = reinterpret_cast<decltype(name)>(dlsym(handle, #name))) != nullptr;
  JAXCONV_DRIVER_FUNCTIONS(JAXCONV_LOOK_UP)
#undef JAXCONV_LOOK_UP

  if (cuDriverGetVersion) cuDriverGetVersion(&version);
  if (!complete || version < least_version) {
    const auto text = [](int number) {
      return std::to_string(number / 1000) + "." + std::to_string(number / 10 % 100);
    };
    throw std::runtime_error("the NVIDIA driver supports CUDA " + text(version) + ", but the installed NVRTC needs " +
                             text(least_version) +
                             ". Update the driver, or install the extra that matches it, such as jaxconv[cuda12].");
  }
}

void Driver::check(CUresult status, const char* action) const {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  cuGetErrorString(status, &text);
  throw std::runtime_error(std::string("cannot ") + action + ": " + (text ? text : "unknown error") + " (CUDA error " +
                           std::to_string(status) + ")");
}

ContextScope::ContextScope(const Driver& driver, CUstream stream) : driver_(driver) {
  driver.check(driver.cuStreamGetCtx(stream, &context_), "find the stream's context");
  driver.check(driver.cuCtxPushCurrent_v2(context_), "enter the stream's context");
}

ContextScope::~ContextScope() { driver_.cuCtxPopCurrent_v2(&context_); }

}  // namespace jaxconv
