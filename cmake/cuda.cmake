# The CUDA kernels are a library of their own that links no torch, so any torch can build it.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND DEFINED ENV{CUDAARCHS})
  # CMake itself reads this only when it first configures a build folder.
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # This machine's GPUs. Without one, code that every card from sm_75 on can run: machine code for
  # sm_90, and PTX that the driver compiles for the others.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  if(failed OR NOT capabilities)
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 90)
  else()
    string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${capabilities}")
    list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  endif()
endif()
enable_language(CUDA)

add_library(robustkernels_cuda SHARED csrc/cuda/backend.cu)
set_target_properties(robustkernels_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                      CUDA_VISIBILITY_PRESET hidden)
target_compile_options(robustkernels_cuda PRIVATE --threads=0)
# Keeps this copy of the CUDA runtime apart from PyTorch's.
target_link_options(robustkernels_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS robustkernels_cuda DESTINATION robustkernels)

set(cuda_version "${CMAKE_CUDA_COMPILER_VERSION}")
string(REPLACE ";" " " cuda_architectures "${CMAKE_CUDA_ARCHITECTURES}")
