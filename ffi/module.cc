// The XLA FFI handlers and the nanobind module that exports them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

TensorMapSpec read_map(nb::handle map) {
  return {
      .buffer = field<int>(map, "buffer"),
      .type = static_cast<CUtensorMapDataType>(field<int>(map, "element")),
      .extents = field<std::vector<cuuint64_t>>(map, "extents"),
      .strides = field<std::vector<cuuint64_t>>(map, "strides"),
      .box = field<std::vector<cuuint32_t>>(map, "box"),
      .steps = field<std::vector<cuuint32_t>>(map, "steps"),
      .lower = field<std::vector<int>>(map, "lower"),
      .upper = field<std::vector<int>>(map, "upper"),
      .swizzle_bytes = field<int>(map, "swizzle_bytes"),
  };
}

// Copies a jaxconv.runtime.handlers.Loaded, so that nothing touches Python afterwards.
Program read_program(nb::handle loaded) {
  std::vector<Launch> launches;
  for (nb::handle launch : loaded.attr("launches")) {
    const auto cubin = nb::cast<nb::bytes>(loaded.attr("cubins")[launches.size()]);
    const auto shared_bytes = field<unsigned>(launch, "shared_bytes");
    launches.push_back({
        .kernel = &Kernel::intern(std::string(cubin.c_str(), cubin.size()), field<std::string>(launch, "name"),
                                  field<int>(loaded, "capability"), shared_bytes),
        .blocks = field<int64_t>(launch, "blocks"),
        .max_blocks = field<int64_t>(launch, "max_blocks"),
        .threads = field<unsigned>(launch, "threads"),
        .cluster = field<unsigned>(launch, "cluster"),
        .shared_bytes = shared_bytes,
        .maps = {},
        .in_place = field<std::vector<int>>(launch, "in_place"),
        .starts_early = field<bool>(launch, "starts_early"),
    });
    for (nb::handle map : launch.attr("maps")) launches.back().maps.push_back(read_map(map));
  }
  return Program(field<std::string>(loaded, "driver"), field<int>(loaded, "least_driver_version"), std::move(launches));
}

// Kernels move 16 bytes at a time, and store some results while they still read operands. Lowering keeps XLA from
// handing them slices that break either, but a stored program may have been lowered without that.
void check_placement(const Program& program, const std::vector<ffi::AnyBuffer>& buffers, size_t operands) {
  const auto name = [&](size_t i) {
    return i < operands ? "operand " + std::to_string(i) : "result " + std::to_string(i - operands);
  };
  const auto start = [&](size_t i) { return reinterpret_cast<uintptr_t>(buffers[i].untyped_data()); };
  const auto end = [&](size_t i) { return start(i) + buffers[i].size_bytes(); };
  constexpr auto advice = ". If this program was exported by an older jaxconv, export it again.";
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (start(i) % 16 && end(i) > start(i)) throw std::runtime_error(name(i) + " is not aligned to 16 bytes" + advice);
    for (size_t other = 0; i >= operands && other < i; ++other) {
      const bool is_same = other < operands && start(i) == start(other) && end(i) == end(other);
      if (is_same && program.works_in_place(other < 2 ? other : other + 2)) continue;
      if (std::max(start(i), start(other)) < std::min(end(i), end(other))) {
        throw std::runtime_error(name(i) + " overlaps " + name(other) + ", which would give wrong values" + advice);
      }
    }
  }
}

// The workspace's leading axes are the instances, whose number a partitioner may have changed since lowering. A call
// without a workspace has one.
Arguments read_buffers(const Program& program, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  if (operands.size() < 2 || results.size() < 1 ||
      operands.size() + std::max<size_t>(results.size(), 2) > Arguments::max_buffers) {
    throw std::runtime_error("a call has two operands, a result and a workspace, and at most " +
                             std::to_string(Arguments::max_buffers) + " buffers in all");
  }
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  check_placement(program, buffers, operands.size());

  Arguments arguments{};
  const auto set = [&](size_t i, ffi::AnyBuffer buffer) {
    arguments.set(i, buffer.untyped_data(), buffer.size_bytes());
  };
  for (size_t i = 0; i < operands.size(); ++i) set(i < 2 ? i : i + 2, buffers[i]);
  for (size_t i = 0; i < results.size(); ++i) set(i + (i < 2 ? 2 : operands.size()), buffers[operands.size() + i]);
  arguments.instances = 1;
  if (results.size() > 1) {
    const auto sizes = (*results.get<ffi::AnyBuffer>(1))->dimensions();
    for (size_t i = 0; i + 1 < sizes.size(); ++i) arguments.instances *= sizes[i];
  }
  return arguments;
}

// An exception must not cross XLA's C interface.
template <class Action>
ffi::Error guarded(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition, std::string("jaxconv: ") + error.what());
  }
}

// XLA's CPU platform has no stream to bind, so the emulator takes a streamless twin of the handlers.
template <bool has_stream>
struct Handlers {
  struct State {
    static inline ffi::TypeId id;
    static inline XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<State>();
    Program program;
  };

  static inline nb::handle loader;

  static ffi::ErrorOr<std::unique_ptr<State>> instantiate(std::string_view plan) {
    nb::gil_scoped_acquire gil;
    std::unique_ptr<State> state;
    const ffi::Error error =
        guarded([&] { state.reset(new State{read_program(loader(nb::str(plan.data(), plan.size())))}); });
    if (error.failure()) return ffi::Unexpected(error);
    return state;
  }

  static ffi::Error initialize(CUstream stream, State* state) {
    return guarded([&] { state->program.load(stream); });
  }

  static ffi::Error execute(CUstream stream, State* state, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return guarded([&] {
      Arguments arguments = read_buffers(state->program, operands, results);
      state->program.run(stream, arguments);
    });
  }

  static XLA_FFI_Error* instantiate_stage(XLA_FFI_CallFrame* frame) {
    static auto* handler = ffi::Ffi::BindInstantiate().Attr<std::string_view>("plan").To(instantiate).release();
    return handler->Call(frame);
  }

  static XLA_FFI_Error* initialize_stage(XLA_FFI_CallFrame* frame) {
    static auto* handler = ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                               .Ctx<ffi::PlatformStream<CUstream>>()
                               .Ctx<ffi::State<State>>()
                               .To(initialize)
                               .release();
    return handler->Call(frame);
  }

  // XLA records a handler in its CUDA graphs if the handler says that it may.
  template <bool is_recordable>
  static XLA_FFI_Error* execute_stage(XLA_FFI_CallFrame* frame) {
    static auto* handler = [] {
      const auto bind = [](auto start) {
        return std::move(start).template Ctx<ffi::State<State>>().RemainingArgs().RemainingRets();
      };
      if constexpr (has_stream && is_recordable) {
        return bind(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>())
            .To(execute, {ffi::Traits::kCmdBufferCompatible})
            .release();
      } else if constexpr (has_stream) {
        return bind(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>()).To(execute).release();
      } else {
        return bind(ffi::Ffi::Bind()).To([](auto... rest) { return execute(nullptr, rest...); }).release();
      }
    }();
    return handler->Call(frame);
  }

  static nb::tuple bundle(nb::callable load, bool is_recordable) {
    loader = load.release();
    nb::dict state, stages;
    state["type_id"] = nb::capsule(&State::id);
    state["type_info"] = nb::capsule(&State::info);
    stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate_stage));
    stages["execute"] =
        nb::capsule(reinterpret_cast<void*>(is_recordable ? &execute_stage<true> : &execute_stage<false>));
    if constexpr (has_stream) stages["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize_stage));
    return nb::make_tuple(state, stages);
  }
};

}  // namespace
}  // namespace jaxconv

NB_MODULE(_ffi, module) {
  module.def("handlers", jaxconv::Handlers<true>::bundle);
  module.def("streamless_handlers",
             [](nanobind::callable load) { return jaxconv::Handlers<false>::bundle(load, false); });
}
