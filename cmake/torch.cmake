# Finds the torch to link against. find_package(Torch) would demand that torch's CUDA toolkit, and
# the reader needs none of it. Sets torch_dir, torch_version, torch_abi and torch_standard.

function(ask_torch expression result)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(${expression})"
                  OUTPUT_VARIABLE answer ERROR_VARIABLE problem RESULT_VARIABLE status
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(status)
    message(FATAL_ERROR "FUSEDOPT_TORCH needs torch at build time; pass --no-build-isolation to "
                        "pip.\n${problem}")
  endif()
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

set(torch_abi "${FUSEDOPT_TORCH_CXX11_ABI}")
string(TOUPPER "${FUSEDOPT_TORCH}" wanted)
if(wanted MATCHES "^(ON|1)$")
  ask_torch("torch.__path__[0]" torch_dir)
  if(torch_abi STREQUAL "")
    ask_torch("int(torch.compiled_with_cxx11_abi())" torch_abi)
  endif()
else()
  set(torch_dir "${FUSEDOPT_TORCH}")
endif()
if(NOT EXISTS "${torch_dir}/version.py")
  message(FATAL_ERROR "FUSEDOPT_TORCH must be ON, OFF or a torch package's folder, and "
                      "'${torch_dir}' has no version.py.")
elseif(NOT torch_abi MATCHES "^[01]$")
  message(FATAL_ERROR "Set FUSEDOPT_TORCH_CXX11_ABI to 0 or 1, as the torch in ${torch_dir} has it.")
endif()

file(STRINGS "${torch_dir}/version.py" torch_version REGEX "^__version__")
string(REGEX REPLACE ".*['\"](.+)['\"].*" "\\1" torch_version "${torch_version}")

if(FUSEDOPT_TORCH_CXX_STANDARD)
  set(torch_standard ${FUSEDOPT_TORCH_CXX_STANDARD})
elseif(torch_version VERSION_GREATER_EQUAL 2.13)
  set(torch_standard 20)  # As its own TorchConfig.cmake asks.
else()
  set(torch_standard 17)
endif()
