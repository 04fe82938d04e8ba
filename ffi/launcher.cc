#include "launcher.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace jaxconv {
namespace {

int current_capability(const Driver& driver) {
  CUdevice device;
  driver.check(driver.cuCtxGetDevice(&device), "find the device");
  const auto attribute = [&](CUdevice_attribute name) {
    int value;
    driver.check(driver.cuDeviceGetAttribute(&value, name, device), "query the device");
    return value;
  };
  return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

void encode(const Driver& driver, const TensorMapSpec& spec, const Parameter& parameter, TensorMap& out) {
  const auto dimensions = static_cast<cuuint32_t>(spec.extents.size());
  cuuint64_t extents[5];
  std::ranges::copy(spec.extents, extents);
  extents[dimensions - 1] *= parameter.instances;
  const auto swizzle = spec.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : spec.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
  constexpr auto interleave = CU_TENSOR_MAP_INTERLEAVE_NONE;
  constexpr auto promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  constexpr auto fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  void* base = parameter.buffer(spec.buffer);
  CUtensorMap map;
  driver.check(
      spec.lower.empty()
          ? driver.cuTensorMapEncodeTiled(&map, spec.type, dimensions, base, extents, spec.strides.data(),
                                          spec.box.data(), spec.steps.data(), interleave, swizzle, promotion, fill)
          : driver.cuTensorMapEncodeIm2col(&map, spec.type, dimensions, base, extents, spec.strides.data(),
                                           spec.lower.data(), spec.upper.data(), spec.box[0], spec.box[1],
                                           spec.steps.data(), interleave, swizzle, promotion, fill),
      "encode a tensor map");
  std::memcpy(&out, &map, sizeof out);
  // Drivers up to CUDA 13.1 set bit 85 for tensors under 128 KiB, where NVIDIA's own libraries clear it.
  if (driver.version <= 13010 && extents[dimensions - 1] * spec.strides.back() < 128 * 1024)
    out.opaque[1] &= ~(1ull << 21);
}

}  // namespace

Kernel& Kernel::intern(const std::string& cubin, const std::string& name, int capability, int shared_bytes) {
  static std::mutex mutex;
  static auto& kernels = *new std::unordered_map<std::string, Kernel>;
  std::scoped_lock lock(mutex);
  const auto [entry, is_new] = kernels.try_emplace(cubin);
  Kernel& kernel = entry->second;
  if (is_new) {
    kernel.cubin_ = &entry->first;
    kernel.name_ = name;
    kernel.capability_ = capability;
    kernel.shared_bytes_ = shared_bytes;
  }
  return kernel;
}

CUfunction Kernel::function(const Driver& driver, CUcontext context) {
  std::scoped_lock lock(mutex_);
  if (const auto found = functions_.find(context); found != functions_.end()) return found->second;

  if (const int actual = current_capability(driver); actual != capability_) {
    throw std::runtime_error("this program was compiled for sm_" + std::to_string(capability_) +
                             ", but the GPU is sm_" + std::to_string(actual) +
                             ". Lower it again on this machine, or with this GPU as the target in jaxconv.options.");
  }
  CUmodule module;
  CUfunction function;
  driver.check(driver.cuModuleLoadData(&module, cubin_->data()), "load a kernel");
  driver.check(driver.cuModuleGetFunction(&function, module, name_.c_str()), "find a kernel");
  driver.check(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes_),
               "reserve shared memory");
  return functions_[context] = function;
}

const Driver& Program::opened_driver() const {
  std::scoped_lock lock(mutex_);
  if (!driver_) driver_.emplace(library_, least_version_);
  return *driver_;
}

void Program::load(CUstream stream) const {
  const Driver& driver = opened_driver();
  const ContextScope scope(driver, stream);
  for (const Launch& launch : launches_) launch.kernel->function(driver, scope.context());
}

bool Program::works_in_place(int buffer) const {
  return std::ranges::any_of(launches_, [&](const Launch& each) { return std::ranges::count(each.in_place, buffer); });
}

void Program::run(CUstream stream, Parameter& parameter) const {
  const Driver& driver = opened_driver();
  const ContextScope scope(driver, stream);
  for (const Launch& launch : launches_) {
    const CUfunction function = launch.kernel->function(driver, scope.context());
    for (size_t i = 0; i < launch.maps.size(); ++i) encode(driver, launch.maps[i], parameter, parameter.maps[i]);

    CUlaunchAttribute attributes[2] = {};
    CUlaunchConfig config{};
    const auto add = [&](CUlaunchAttributeID id) -> auto& {
      attributes[config.numAttrs].id = id;
      return attributes[config.numAttrs++].value;
    };
    if (launch.cluster > 1) add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {launch.cluster, 1, 1};
    if (launch.starts_early && driver.version >= 12030) {  // Older drivers' graphs have no such edge.
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
    }
    config.gridDimX = std::min(launch.blocks * parameter.instances, launch.max_blocks);
    config.blockDimX = launch.threads;
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = launch.shared_bytes;
    config.hStream = stream;
    config.attrs = attributes;
    void* parameters[] = {&parameter};
    driver.check(driver.cuLaunchKernelEx(&config, function, parameters, nullptr), "launch a kernel");
  }
}

}  // namespace jaxconv
