cmake_minimum_required(VERSION 3.25)
project(torch_tpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Sets TORCH_DIR, TORCH_VERSION and PJRT_INCLUDE_DIR. Torch's own CMake package is not used: for a
# CUDA build of torch it demands a CUDA toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/build_backend/locate.py
  OUTPUT_FILE ${PROJECT_BINARY_DIR}/located.cmake
  COMMAND_ERROR_IS_FATAL ANY)
include(${PROJECT_BINARY_DIR}/located.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
option(TORCH_TPU_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TORCH_TPU_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
if(TORCH_TPU_SANITIZE)
  # The vptr check needs type information that libtorch does not export.
  set(sanitizer -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
elseif(TORCH_TPU_SANITIZE_THREADS)
  set(sanitizer -fsanitize=thread)
endif()
if(sanitizer)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -DNDEBUG")
  add_compile_options(${sanitizer})
  add_link_options(${sanitizer})
endif()
include_directories(csrc)
include_directories(SYSTEM ${PJRT_INCLUDE_DIR})

# These layers see none of torch's headers, which is what keeps the build quick.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/base/*.cpp csrc/pjrt/*.cpp csrc/runtime/*.cpp
  csrc/trace/*.cpp csrc/execution/*.cpp)
add_library(core OBJECT ${core_sources})
set(standard_headers
  <algorithm> <cmath> <deque> <functional> <map> <optional> <span> <string> <vector>)
target_precompile_headers(core PRIVATE ${standard_headers} <future> <unordered_map>)

# These run only when a program is first seen, beside XLA's far longer compile.
file(GLOB_RECURSE translation_sources CONFIGURE_DEPENDS csrc/hlo/*.cpp csrc/ops/*.cpp csrc/bounds/*.cpp
  csrc/graph/*.cpp)
add_library(translation OBJECT ${translation_sources})
target_precompile_headers(translation PRIVATE ${standard_headers})
set_target_properties(translation PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
if(NOT sanitizer)
  target_compile_options(translation PRIVATE $<$<CONFIG:Release>:-O1>)
endif()

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS csrc/device/*.cpp csrc/distributed/*.cpp
  csrc/python/*.cpp)
add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE ${TORCH_DIR}/include)
target_compile_definitions(torch_headers INTERFACE AT_PER_OPERATOR_HEADERS)
Python_add_library(_C MODULE WITH_SOABI ${torch_sources})
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <torch/library.h>
  <ATen/core/dispatch/Dispatcher.h>)
# Most of their time goes to torch's headers and templates, which sources in one batch share.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
target_link_directories(_C PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_C PRIVATE
  core translation torch_headers c10 torch_cpu torch_python ${CMAKE_DL_LIBS})

# Never built. clang-tidy reads each group of sources as one file, and so parses the headers of torch
# and the standard library once for it. A group's private names must therefore differ.
add_library(for_lint OBJECT EXCLUDE_FROM_ALL ${core_sources} ${translation_sources} ${torch_sources})
target_link_libraries(for_lint PRIVATE torch_headers Python::Module)
set_target_properties(for_lint PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${torch_sources} PROPERTIES UNITY_GROUP torch)
foreach(layer base pjrt hlo ops bounds graph runtime trace execution)
  file(GLOB_RECURSE layer_sources csrc/${layer}/*.cpp)
  set_source_files_properties(${layer_sources} PROPERTIES UNITY_GROUP ${layer})
endforeach()

file(CONFIGURE OUTPUT _built_for.txt CONTENT "${TORCH_VERSION}\n")
install(TARGETS _C LIBRARY DESTINATION torch_tpu)
install(FILES ${PROJECT_BINARY_DIR}/_built_for.txt DESTINATION torch_tpu)
