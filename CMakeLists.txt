cmake_minimum_required(VERSION 3.26)
project(jaxconv LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Both sets of headers come from wheels on the build environment's path. cuda.h may also come from a local toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
find_path(XLA_INCLUDE xla/ffi/api/ffi.h HINTS ${python_path} PATH_SUFFIXES jaxlib/include REQUIRED NO_CACHE)
find_path(
  CUDA_INCLUDE cuda.h
  HINTS ${python_path} ENV CUDA_HOME
  PATHS /usr/local/cuda
  PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include include REQUIRED NO_CACHE)

nanobind_add_module(_ffi STABLE_ABI NB_SUPPRESS_WARNINGS ffi/buffers.cc ffi/driver.cc ffi/launcher.cc ffi/module.cc)
target_compile_features(_ffi PRIVATE cxx_std_20)
target_compile_options(_ffi PRIVATE -Wall -Wextra)
target_include_directories(_ffi PRIVATE jaxconv/kernels)
target_include_directories(_ffi SYSTEM PRIVATE "${XLA_INCLUDE}" "${CUDA_INCLUDE}")
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _ffi LIBRARY DESTINATION jaxconv)
