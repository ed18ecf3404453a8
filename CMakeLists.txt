# docs/installing.md describes the options.
cmake_minimum_required(VERSION 3.24)
project(fusedopt LANGUAGES NONE)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "fusedopt runs on Linux alone, WSL 2 included, and this is "
                      "${CMAKE_SYSTEM_NAME}. Use torch.optim here; docs/wheels.md shows how one "
                      "requirements file serves both.")
endif()
enable_language(CXX)

set(FUSEDOPT_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(FUSEDOPT_CUDA_ARCHS default CACHE STRING "Machine code to bake in, such as 80;90, or none")
set(FUSEDOPT_CUDA_PTX default CACHE STRING "PTX to bake in, such as 90, or none")
set(FUSEDOPT_TORCH OFF CACHE STRING "Add the linked backend: OFF, ON or a torch package's folder")
set(FUSEDOPT_TORCH_CXX11_ABI "" CACHE STRING "That torch's C++ ABI, 0 or 1; empty to detect it")
set(FUSEDOPT_TORCH_CXX_STANDARD "" CACHE STRING "That torch's C++ standard; empty to detect it")
set(FUSEDOPT_PACKAGE fusedopt CACHE STRING "The Python package that receives the backends")
set(FUSEDOPT_KERNELS "" CACHE PATH "Link the kernels that a FUSEDOPT_KERNELS_ONLY build installed")
option(FUSEDOPT_KERNELS_ONLY "Build only the kernel library, which needs no Python" OFF)
option(FUSEDOPT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_SKIP_RPATH ON)

# -Wpsabi is about passing vectors between functions, and those functions are always inlined.
set(host_flags -Wall -Wextra -Wno-psabi -ffunction-sections -fdata-sections
               -ffile-prefix-map=${PROJECT_SOURCE_DIR}=. -ffile-prefix-map=${PROJECT_BINARY_DIR}=.)
# LAMB's float64 kernels come out wrong from gcc 14.3 if it may reorder their vectors' loads and
# stores on the stack by their types.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND host_flags -fno-strict-aliasing -fstack-reuse=none)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 14)
    list(APPEND host_flags -mno-early-ldp-fusion -mno-late-ldp-fusion)
  endif()
endif()
if(FUSEDOPT_WERROR)
  list(APPEND host_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")
include_directories(csrc)

# Either way this defines the target fusedopt_kernels and the kernels_* facts about it.
if(FUSEDOPT_KERNELS)
  include(${FUSEDOPT_KERNELS}/lib/fusedopt_kernels.cmake)
else()
  include(cmake/kernels.cmake)
endif()

if(NOT FUSEDOPT_KERNELS_ONLY)
  include(cmake/backends.cmake)
endif()
