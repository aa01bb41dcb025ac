# Test programs link the static modules, to reach their insides. Stand-ins that they define must be visible.
set(CMAKE_CXX_VISIBILITY_PRESET default)

find_package(GTest REQUIRED)
find_package(rapidcheck CONFIG QUIET)
set(GRADWIRE_HAS_RAPIDCHECK ${rapidcheck_FOUND})

find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(GRADWIRE_TORCH_PYTHON "" CACHE FILEPATH "The interpreter for tests that use PyTorch, if not Python3_EXECUTABLE")
if(NOT GRADWIRE_TORCH_PYTHON)
  set(GRADWIRE_TORCH_PYTHON "${Python3_EXECUTABLE}")
endif()
set(GRADWIRE_NEWEST_TORCH_PYTHON "" CACHE FILEPATH "An interpreter with another PyTorch, for the tests *.newest")
set(GRADWIRE_OLDEST_TORCH_PYTHON "" CACHE FILEPATH "The same for the tests *.oldest")

# conftest.py gives a run in which all skipped the status 77, and names the skipped cases.
set(pytest -m pytest -q -p no:cacheprovider)
set(python_package "PYTHONPATH=${PROJECT_SOURCE_DIR}/python" "GRADWIRE_LIBRARY=$<TARGET_FILE:gradwire::gradwire>")

add_test(NAME layers COMMAND "${Python3_EXECUTABLE}" ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}/test_layers.py")

# Flags for targets that include GoogleTest. They share gradwire_test_main's precompiled header, so all must
# agree on threads and on position independence.
function(gradwire_test_options target)
  gradwire_compile_options(${target})
  gradwire_optimize_lightly(${target})
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-pthread>")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  if(target STREQUAL "gradwire_test_main")
    gradwire_precompile(${target} tests)
  else()
    target_precompile_headers(${target} REUSE_FROM gradwire_test_main)
  endif()
endfunction()

add_library(gradwire_test_support STATIC support/heap_counter.cpp)
target_include_directories(gradwire_test_support PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(gradwire_test_support PUBLIC gradwire_arrays GTest::gmock GTest::gtest)
gradwire_compile_options(gradwire_test_support)
gradwire_sources(gradwire_test_support CUDA_SOURCES support/stall.cu NO_CUDA_SOURCES support/stall_absent.cpp)

# gradwire_test_program(NAME SOURCES ... [CUDA_SOURCES ...] [USES targets...])
# Builds bin/tests/NAME_test. The sources or USES provide main.
function(gradwire_test_program name)
  add_executable(${name}_test)
  gradwire_sources(${name}_test USES gradwire_test_support)
  gradwire_sources(${name}_test ${ARGN})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
  gradwire_test_options(${name}_test)
endfunction()

# gradwire_test(NAME [NO_GPU] ...), with the same arguments: a single-process test program. CTest runs its cases
# for the CPU as NAME, and those with "cuda" in their name as NAME.cuda, which is skipped without a GPU.
# An entry that selects no case fails, so a program that never uses a GPU says NO_GPU, and runs whole as NAME.
function(gradwire_test name)
  cmake_parse_arguments(arg NO_GPU "" "" ${ARGN})
  gradwire_test_program(${name} ${arg_UNPARSED_ARGUMENTS})
  target_sources(${name}_test PRIVATE $<TARGET_OBJECTS:gradwire_test_main>)
  if(arg_NO_GPU)
    add_test(NAME ${name} COMMAND ${name}_test)
  else()
    add_test(NAME ${name} COMMAND ${name}_test --gtest_filter=-*cuda*)
    add_test(NAME ${name}.cuda COMMAND ${name}_test --gtest_filter=*cuda*)
    set_tests_properties(${name}.cuda PROPERTIES LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 600)
  endif()
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# gradwire_python_test(NAME arguments...)
# Runs pytest on the package in the checkout. A NAME that ends in .newest runs on GRADWIRE_NEWEST_TORCH_PYTHON, on the
# CPU, and is left out if that is not set. Likewise for .oldest.
function(gradwire_python_test name)
  string(REGEX MATCH "(newest|oldest)$" age ${name})
  string(TOUPPER "GRADWIRE_${age}_TORCH_PYTHON" interpreter)
  if(NOT age)
    add_test(NAME ${name} COMMAND "${GRADWIRE_TORCH_PYTHON}" ${pytest} ${ARGN})
  elseif(${interpreter})
    add_test(NAME ${name} COMMAND "${${interpreter}}" ${pytest} ${ARGN})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=set:)
  else()
    return()
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${python_package}" SKIP_RETURN_CODE 77 TIMEOUT 900)
  gradwire_own_mpi_folder(${name})
endfunction()

# gradwire_property_test(NAME ...), with the same arguments: RapidCheck properties on the CPU, with a fixed
# seed. CTest runs them as NAME, which is skipped without RapidCheck.
function(gradwire_property_test name)
  if(GRADWIRE_HAS_RAPIDCHECK)
    gradwire_test_program(${name} ${ARGN})
    target_sources(${name}_test PRIVATE $<TARGET_OBJECTS:gradwire_test_main>)
    target_link_libraries(${name}_test PRIVATE rapidcheck)
    add_test(NAME ${name} COMMAND ${name}_test)
  else()
    add_test(NAME ${name} COMMAND sh -c "echo 'RapidCheck was not found'; exit 77")
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1 SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# gradwire_own_mpi_folder(TEST...)
# Open MPI keeps all of a user's jobs under one folder, which a job that ends can remove under one that starts.
# So each test that starts MPI beside others gets its own. Open MPI also leaks, so LeakSanitizer is off there.
function(gradwire_own_mpi_folder)
  foreach(test IN LISTS ARGN)
    set(folder "${PROJECT_BINARY_DIR}/mpi/${test}")
    file(MAKE_DIRECTORY "${folder}")
    set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION
      "OMPI_MCA_orte_tmpdir_base=set:${folder}" LSAN_OPTIONS=set:detect_leaks=0)
  endforeach()
endfunction()

add_library(gradwire_test_main OBJECT support/main.cpp)
target_link_libraries(gradwire_test_main PRIVATE gradwire_test_support)
gradwire_test_options(gradwire_test_main)

foreach(module core memory arrays encode encode/nd4j comm share share/checkpoint capi python compatibility checks)
  add_subdirectory(${module})
endforeach()
if(GRADWIRE_HAS_LINALG)
  add_subdirectory(linalg)
endif()
if(GRADWIRE_PROGRAM)
  add_subdirectory(cli)
  add_subdirectory(launch)
  add_subdirectory(docs)
  add_subdirectory(fuzz)
  if(GRADWIRE_INSTALL AND NOT GRADWIRE_SANITIZE)
    add_subdirectory(install)
  endif()
endif()
