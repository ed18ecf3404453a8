# The kernel layer: all of csrc but binding/. It sees neither torch's headers nor Python's,
# so one build serves every wheel of a toolkit.

include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
set(kernels_compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

# The rules say where to fuse a multiply and an add; see kernel/pack.h.
set(arithmetic_flags -ffp-contract=off -fno-math-errno)

add_library(fusedopt_kernels STATIC csrc/core/chunks.cpp csrc/core/plan.cpp
                                    csrc/cpu/dispatch.cpp csrc/cpu/executor.cpp
                                    csrc/cpu/rollback.cpp csrc/cpu/thread_pool.cpp
                                    csrc/kernel/rules.cpp)
target_compile_options(fusedopt_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${arithmetic_flags}>")

# For a source that is compiled several times, each with flags of its own.
function(add_unit name source)
  add_library(kernels_${name} OBJECT ${source})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(fusedopt_kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

function(add_instruction_set name)
  add_unit(${name} csrc/cpu/kernels.cpp -DFUSEDOPT_TARGET=on_${name} ${arithmetic_flags} ${ARGN})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon -DFUSEDOPT_NEON)
endif()

target_link_libraries(fusedopt_kernels INTERFACE ${static_cudart} pthread dl rt)
if(kernels_cuda)
  target_sources(fusedopt_kernels PRIVATE csrc/cuda/conveyor.cpp csrc/cuda/device.cpp
                                          csrc/cuda/executor.cu csrc/cuda/graphs.cpp
                                          csrc/cuda/matrices.cu csrc/cuda/pinned.cpp
                                          csrc/cuda/staging.cpp)
  target_include_directories(fusedopt_kernels SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(fusedopt_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

  # One unit for each rule, so that they build side by side.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/kernel/rules.h)
  file(READ csrc/kernel/rules.h rules)
  if(NOT rules MATCHES "using Rules =[ \n]+RuleList<([A-Za-z0-9_, \n]+)>;")
    message(FATAL_ERROR "csrc/kernel/rules.h must have 'using Rules = RuleList<Name, ...>;'.")
  endif()
  string(REGEX MATCHALL "[A-Za-z0-9_]+" rules "${CMAKE_MATCH_1}")
  foreach(rule IN LISTS rules)
    add_unit(${rule} csrc/cuda/rule_executor.cu -DFUSEDOPT_RULE=${rule} ${cuda_flags})
  endforeach()
else()
  target_sources(fusedopt_kernels PRIVATE csrc/cuda/absent.cpp)
endif()

if(FUSEDOPT_KERNELS_ONLY)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/prebuilt_kernels.cmake.in fusedopt_kernels.cmake @ONLY)
  install(TARGETS fusedopt_kernels DESTINATION lib)
  install(FILES ${PROJECT_BINARY_DIR}/fusedopt_kernels.cmake ${static_cudart} DESTINATION lib)
endif()
