# What a build holds, and the settings that all of its targets share.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
  set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
endif()

# Each is ON, OFF, or AUTO: on where what it needs is found.
set(GRADWIRE_CUDA AUTO CACHE STRING "The CUDA back end; needs nvcc 12 or newer")
set(GRADWIRE_NCCL AUTO CACHE STRING "The NCCL transport; needs CUDA and NCCL")
set(GRADWIRE_MPI AUTO CACHE STRING "The MPI transport")
set(GRADWIRE_LINALG AUTO CACHE STRING "Linear algebra; needs OpenBLAS and LAPACKE")

string(COMPARE EQUAL "${CMAKE_BUILD_TYPE}" Release is_release)
option(GRADWIRE_ALL_GPUS "Compile for every GPU from sm_75 on, and not only for this machine's" ${is_release})
option(GRADWIRE_PROGRAM "Build the gradwire program; needs MPI and linear algebra" ${PROJECT_IS_TOP_LEVEL})
option(GRADWIRE_INSTALL "Add the rules for cmake --install and CPack" ${PROJECT_IS_TOP_LEVEL})
option(GRADWIRE_TESTS "Build the tests" OFF)
option(GRADWIRE_WERROR "Treat compiler warnings as errors" OFF)
set(GRADWIRE_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

if(GRADWIRE_PROGRAM AND NOT (GRADWIRE_MPI AND GRADWIRE_LINALG))
  message(FATAL_ERROR "The program needs GRADWIRE_MPI and GRADWIRE_LINALG; turn them on, or GRADWIRE_PROGRAM off")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The public headers make their own declarations visible.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
