// Turns the buffers that XLA gives a call into the kernels' parameter, and refuses any that they cannot take.
#pragma once

#include <string_view>
#include <vector>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {

// What a plan expects in a buffer, for each instance.
struct Contents {
  xla::ffi::DataType type;
  size_t elements;
};

// From JAX's name. These functions throw std::runtime_error.
xla::ffi::DataType type_named(std::string_view name);

// `contents` has the operands and then the results. It is empty for the plans of older releases.
Parameter read_buffers(const Program& program, const std::vector<Contents>& contents, xla::ffi::RemainingArgs operands,
                       xla::ffi::RemainingRets results);

}  // namespace jaxconv
