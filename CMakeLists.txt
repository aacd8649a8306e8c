cmake_minimum_required(VERSION 3.24)
project(robustkernels LANGUAGES CXX)

set(RK_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (whenever nvcc is found), ON or OFF")
option(RK_EMULATOR "Build the emulator that runs the CUDA kernels on a CPU, for tests" OFF)
option(RK_SANITIZE "Build the C++ with AddressSanitizer and UBSan, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The loops are vectorised by hand; -O3 only doubles the build time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
include_directories(csrc)
if(RK_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# PyTorch ships pybind11's headers beside its own.
include_directories(SYSTEM "${torch_dir}/include")

file(GLOB bindings CONFIGURE_DEPENDS python/*.cpp)
Python_add_library(_kernels MODULE WITH_SOABI ${bindings})
# Every torch from 2.10 on loads the module: it uses only the stable ABI. module.cpp includes no
# torch, and torch 2.11's copy of pybind11 refuses this definition.
list(FILTER bindings EXCLUDE REGEX "/module\\.cpp$")
set_source_files_properties(${bindings} PROPERTIES
                            COMPILE_DEFINITIONS TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(_kernels PRIVATE -Wall -Wextra)
target_link_directories(_kernels PRIVATE "${torch_dir}/lib")
target_link_libraries(_kernels PRIVATE torch_cpu ${CMAKE_DL_LIBS})
install(TARGETS _kernels DESTINATION robustkernels)

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT csrc/cpu/backend.cpp csrc/convolution/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE RK_ISA=${name})
  # GCC 12 reports its own AVX-512 header as reading uninitialised values.
  target_compile_options(cpu_${name} PRIVATE ${ARGN} -fno-math-errno -ffp-contract=fast -Wall -Wextra
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  # It also stops flattening at an always-inline function, and would make a call for each register.
  target_compile_options(cpu_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=max-inline-insns-single=1000
                         --param=large-function-growth=1000 --param=inline-unit-growth=200>)
  target_link_libraries(_kernels PRIVATE cpu_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
endif()

if(RK_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(RK_CUDA "${CMAKE_CUDA_COMPILER}")
endif()
set(cuda_version "")
set(cuda_architectures "")
if(RK_CUDA)
  include(cmake/cuda.cmake)
endif()
set_source_files_properties(python/module.cpp PROPERTIES COMPILE_DEFINITIONS
  "RK_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\";RK_CUDA_VERSION=\"${cuda_version}\";RK_CUDA_ARCHITECTURES=\"${cuda_architectures}\"")

if(RK_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
