// Runs a plan's launches. The structs mirror jaxconv/plan.py, which describes their fields.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/parameter.cuh"
#include "driver.h"

namespace jaxconv {

// A compiled kernel, loaded once into each context that uses it.
class Kernel {
 public:
  // Kernels live as long as the process, because a CUDA graph may outlive the executable that recorded it.
  static Kernel& intern(const std::string& cubin, const std::string& name, int capability, int shared_bytes);

  // `context` must be current.
  CUfunction function(const Driver& driver, CUcontext context);

 private:
  const std::string* cubin_;
  std::string name_;
  int capability_, shared_bytes_;
  std::mutex mutex_;
  std::unordered_map<CUcontext, CUfunction> functions_;
};

struct TensorMapSpec {
  int buffer;
  CUtensorMapDataType type;
  std::vector<cuuint64_t> extents, strides;
  std::vector<cuuint32_t> box, steps;
  std::vector<int> lower, upper;
  int swizzle_bytes;
};

struct Launch {
  Kernel* kernel;
  int64_t blocks, max_blocks;
  unsigned threads, cluster, shared_bytes;
  std::vector<TensorMapSpec> maps;
  std::vector<int> in_place;
  bool starts_early;
};

// Its methods throw std::runtime_error.
class Program {
 public:
  Program(std::string driver_library, int least_driver_version, std::vector<Launch> launches)
      : library_(std::move(driver_library)), least_version_(least_driver_version), launches_(std::move(launches)) {}

  // Loads the kernels onto the stream's device, so that `run` need not.
  void load(CUstream stream) const;

  // Whether a result may be the very same memory as this buffer.
  bool works_in_place(int buffer) const;

  // Enqueues the launches. `parameter` holds all but the tensor maps.
  void run(CUstream stream, Parameter& parameter) const;

 private:
  // It is opened only to load or run, so that a program can be compiled on a machine that has none.
  const Driver& opened_driver() const;

  std::string library_;
  int least_version_;
  std::vector<Launch> launches_;
  mutable std::mutex mutex_;
  mutable std::optional<Driver> driver_;
};

}  // namespace jaxconv
