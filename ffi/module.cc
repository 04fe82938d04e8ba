// The XLA FFI handlers and the nanobind module that exports them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <stdexcept>
#include <string_view>

#include "buffers.h"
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
  const nb::object plan = loaded.attr("plan");
  std::vector<Launch> launches;
  for (nb::handle launch : plan.attr("launches")) {
    const auto cubin = nb::cast<nb::bytes>(loaded.attr("cubins")[launches.size()]);
    const auto shared_bytes = field<unsigned>(launch, "shared_bytes");
    launches.push_back({
        .kernel = &Kernel::intern(std::string(cubin.c_str(), cubin.size()), field<std::string>(launch, "name"),
                                  field<int>(plan, "capability"), shared_bytes),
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

std::vector<Contents> read_contents(nb::handle loaded) {
  std::vector<Contents> contents;
  for (nb::handle each : loaded.attr("plan").attr("buffers")) {
    contents.push_back({type_named(field<std::string>(each, "dtype")), field<size_t>(each, "elements")});
  }
  return contents;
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
    std::vector<Contents> contents;
  };

  static inline nb::handle loader;

  static ffi::ErrorOr<std::unique_ptr<State>> instantiate(std::string_view plan) {
    nb::gil_scoped_acquire gil;
    std::unique_ptr<State> state;
    const ffi::Error error = guarded([&] {
      const nb::object loaded = loader(nb::str(plan.data(), plan.size()));
      state.reset(new State{read_program(loaded), read_contents(loaded)});
    });
    if (error.failure()) return ffi::Unexpected(error);
    return state;
  }

  static ffi::Error initialize(CUstream stream, State* state) {
    return guarded([&] { state->program.load(stream); });
  }

  static ffi::Error execute(CUstream stream, State* state, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return guarded([&] {
      Parameter parameter = read_buffers(state->program, state->contents, operands, results);
      state->program.run(stream, parameter);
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

  template <bool is_recordable>
  static nb::dict stages() {
    nb::dict found;
    found["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate_stage));
    found["execute"] = nb::capsule(reinterpret_cast<void*>(&execute_stage<is_recordable>));
    if constexpr (has_stream) found["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize_stage));
    return found;
  }

  static nb::tuple bundle(nb::callable load) {
    loader = load.release();
    nb::dict state;
    state["type_id"] = nb::capsule(&State::id);
    state["type_info"] = nb::capsule(&State::info);
    return nb::make_tuple(state, stages<false>(), stages<true>());
  }
};

}  // namespace
}  // namespace jaxconv

NB_MODULE(_ffi, module) {
  module.def("handlers", jaxconv::Handlers<true>::bundle);
  module.def("streamless_handlers", jaxconv::Handlers<false>::bundle);
}
