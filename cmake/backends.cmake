# The Python modules, each with the metadata from which the loader decides whether to import it.

find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.Module)
if(SKBUILD_SOABI)
  set(Python_SOABI ${SKBUILD_SOABI})  # In a cross build, the target's and not this Python's.
endif()
find_package(pybind11 CONFIG REQUIRED)

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX REPLACE ".*\"(.+)\"" "\\1" version "${version}")
if(SKBUILD_PROJECT_VERSION_FULL)
  set(version ${SKBUILD_PROJECT_VERSION_FULL})
endif()

function(json_list prefix items result)
  list(TRANSFORM items REPLACE "^(.+)$" "\"${prefix}\\1\"")
  list(JOIN items ", " joined)
  set(${result} "[${joined}]" PARENT_SCOPE)
endfunction()

function(add_backend binding json_torch json_abi)
  set(target _${binding})
  Python_add_library(${target} MODULE WITH_SOABI
                     csrc/binding/containers.cpp csrc/binding/geometry.cpp csrc/binding/module.cpp
                     csrc/binding/part.cpp csrc/binding/row_builder.cpp csrc/binding/scheme.cpp
                     csrc/binding/update.cpp csrc/binding/readers/${binding}.cpp)
  # As one unit, pybind11 is parsed once and the reader inlines into the loop over parameters.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${target} PRIVATE FUSEDOPT_MODULE=${target})
  target_include_directories(${target} SYSTEM PRIVATE ${pybind11_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE fusedopt_kernels)
  # With its own C++ runtime and one exported symbol, a module asks nothing of the host's libstdc++
  # and cannot be confused with another backend in the same process.
  file(CONFIGURE OUTPUT ${target}.map CONTENT "{ global: PyInit_${target}; local: *; };\n")
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--gc-sections LINKER:--as-needed
                      LINKER:--version-script=${PROJECT_BINARY_DIR}/${target}.map)

  # fusedopt_cu118_torch21 has cu118-torch21-linked; fusedopt itself has plain "linked".
  string(REGEX REPLACE "^fusedopt_" "" name "${FUSEDOPT_PACKAGE}_${binding}")
  string(REPLACE "_" "-" name "${name}")
  set(json_cuda null)
  if(kernels_cuda)
    set(json_cuda "\"${kernels_cuda}\"")
  endif()
  json_list(sm_ "${kernels_archs}" json_archs)
  json_list(compute_ "${kernels_ptx}" json_ptx)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/backend.json.in ${binding}.backend.json @ONLY)

  install(TARGETS ${target} DESTINATION ${FUSEDOPT_PACKAGE})
  install(FILES ${PROJECT_BINARY_DIR}/${binding}.backend.json DESTINATION ${FUSEDOPT_PACKAGE})
endfunction()

add_backend(portable null null)

if(FUSEDOPT_TORCH)
  include(${CMAKE_CURRENT_LIST_DIR}/torch.cmake)
  set(json_abi false)
  if(torch_abi)
    set(json_abi true)
  endif()
  add_backend(linked "\"${torch_version}\"" ${json_abi})
  set_target_properties(_linked PROPERTIES CXX_STANDARD ${torch_standard})
  target_compile_definitions(_linked PRIVATE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
  # After pybind11's own folder, so that the copy that torch bundles is never mixed with it.
  target_include_directories(_linked SYSTEM PRIVATE ${torch_dir}/include
                                                    ${torch_dir}/include/torch/csrc/api/include)
  target_compile_options(_linked PRIVATE -ffile-prefix-map=${torch_dir}=torch)
  # No RPATH is needed: torch is imported first, and has loaded them.
  target_link_directories(_linked PRIVATE ${torch_dir}/lib)
  # libstdc++ goes first, or the linker takes the parts of it that some torch builds export.
  target_link_libraries(_linked PRIVATE -l:libstdc++.a c10 torch_cpu torch_python)
endif()

if(NOT FUSEDOPT_PACKAGE STREQUAL "fusedopt")
  file(CONFIGURE OUTPUT __init__.py CONTENT "\"\"\"Backends that fusedopt finds and loads.\"\"\"\n")
  install(FILES ${PROJECT_BINARY_DIR}/__init__.py DESTINATION ${FUSEDOPT_PACKAGE})
endif()
