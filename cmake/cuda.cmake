# Finds nvcc and settles the archs. They never come from the build machine's GPU.
# Sets kernels_cuda (empty without CUDA), kernels_archs and kernels_ptx.

set(kernels_cuda "")
set(kernels_archs "")
set(kernels_ptx "")

string(TOUPPER "${FUSEDOPT_CUDA}" wanted)
if(NOT wanted MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "FUSEDOPT_CUDA is '${FUSEDOPT_CUDA}'; it must be AUTO, ON or OFF.")
elseif(NOT wanted)
  return()
endif()

# Keeps CMake from choosing archs of its own; the flags below name them.
set(CMAKE_CUDA_ARCHITECTURES OFF)
if(wanted STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(WARNING "No working nvcc was found, so fusedopt gets CPU kernels alone. "
                    "For a GPU, install a wheel, or set CUDACXX to nvcc's path and build again.")
    return()
  endif()
endif()
enable_language(CUDA)

string(REGEX MATCH "^[0-9]+\\.[0-9]+" kernels_cuda "${CMAKE_CUDA_COMPILER_VERSION}")
if(kernels_cuda VERSION_LESS 11.8)
  message(FATAL_ERROR "fusedopt needs CUDA 11.8 or later, and ${CMAKE_CUDA_COMPILER} is "
                      "${kernels_cuda}. Set CUDACXX to a newer nvcc, or FUSEDOPT_CUDA to OFF.")
endif()

set(default_archs 75 80 86 89 90)
if(kernels_cuda VERSION_LESS 13)
  list(PREPEND default_archs 60 61 70)
endif()
if(kernels_cuda VERSION_GREATER_EQUAL 12.8)
  list(APPEND default_archs 100 120)
endif()

# Accepts 86, 8.6, sm_86 and compute_86, separated by semicolons, commas or spaces.
function(read_arch_list setting default result)
  string(TOLOWER "${${setting}}" text)
  string(STRIP "${text}" text)
  if(text STREQUAL "default")
    set(text "${default}")
  elseif(text STREQUAL "none")
    set(text "")
  endif()
  string(REGEX REPLACE "sm_|compute_|\\." "" text "${text}")
  string(REGEX MATCHALL "[^;, ]+" archs "${text}")
  foreach(arch IN LISTS archs)
    if(NOT arch MATCHES "^[0-9][0-9][0-9]?$")
      message(FATAL_ERROR "${setting} has '${arch}'; list compute capabilities, such as 80;90.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES archs)
  list(SORT archs COMPARE NATURAL)
  set(${result} "${archs}" PARENT_SCOPE)
endfunction()

read_arch_list(FUSEDOPT_CUDA_ARCHS "${default_archs}" kernels_archs)
string(REGEX MATCH "[0-9]+$" newest_arch "${kernels_archs}")
if(newest_arch GREATER 90)
  set(newest_arch 90)  # Nothing here needs more, and it serves more GPUs.
endif()
read_arch_list(FUSEDOPT_CUDA_PTX "${newest_arch}" kernels_ptx)
if(NOT kernels_archs AND NOT kernels_ptx)
  message(FATAL_ERROR "FUSEDOPT_CUDA_ARCHS and FUSEDOPT_CUDA_PTX are both empty.")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # kernels.cmake links the static one by its path.
# Some of them hold paths, which nvcc would split at a space.
list(TRANSFORM host_flags REPLACE "^(.* .*)$" "\"\\1\"" OUTPUT_VARIABLE quoted_host_flags)
list(JOIN quoted_host_flags "," joined_host_flags)
set(cuda_flags --fmad=false --threads=0 -Wno-deprecated-gpu-targets -Xfatbin=-compress-all
               -Xcompiler=${joined_host_flags})
if(FUSEDOPT_WERROR)
  list(APPEND cuda_flags -Werror=all-warnings)
endif()
# The sources differ only at these archs. Those between share their PTX, which is the slow part to
# compile, and ptxas still schedules each one's machine code for itself.
set(levels 80 90)
if(kernels_cuda VERSION_LESS 13)
  list(PREPEND levels 60 70)
endif()
foreach(arch IN LISTS kernels_archs)
  set(virtual_arch ${arch})
  foreach(level IN LISTS levels)
    if(arch GREATER_EQUAL level)
      set(virtual_arch ${level})
    endif()
  endforeach()
  list(APPEND cuda_flags -gencode=arch=compute_${virtual_arch},code=sm_${arch})
endforeach()
foreach(arch IN LISTS kernels_ptx)
  list(APPEND cuda_flags -gencode=arch=compute_${arch},code=compute_${arch})
endforeach()

find_library(static_cudart libcudart_static.a REQUIRED HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
file(REAL_PATH ${static_cudart} static_cudart)
