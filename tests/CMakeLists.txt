find_package(GTest REQUIRED)

add_library(gradwire_test_support STATIC support/heap_counter.cpp)
target_include_directories(gradwire_test_support PUBLIC . "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(gradwire_test_support PUBLIC gradwire::memory GTest::gmock GTest::gtest)
gradwire_compile_options(gradwire_test_support)

# gradwire_test_program(NAME SOURCES ... [CUDA_SOURCES ...] [USES targets...])
# Builds bin/tests/NAME_test. The sources or USES provide main.
function(gradwire_test_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;CUDA_SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
  target_link_libraries(${name}_test PRIVATE gradwire_test_support ${arg_USES})
  gradwire_compile_options(${name}_test)
  if(GRADWIRE_HAS_CUDA AND arg_CUDA_SOURCES)
    target_sources(${name}_test PRIVATE ${arg_CUDA_SOURCES})
    target_link_libraries(${name}_test PRIVATE CUDA::cudart_static)
  endif()
endfunction()

# gradwire_test(NAME ...), with the same arguments: a single-process test program. CTest runs its cases for
# the CPU as NAME, and those with "cuda" in their name as NAME.cuda, which is skipped without a GPU.
function(gradwire_test name)
  gradwire_test_program(${name} ${ARGN})
  target_sources(${name}_test PRIVATE $<TARGET_OBJECTS:gradwire_test_main>)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_filter=-*cuda*)
  add_test(NAME ${name}.cuda COMMAND ${name}_test --gtest_filter=*cuda*)
  set_tests_properties(${name} ${name}.cuda PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  set_tests_properties(${name}.cuda PROPERTIES LABELS gpu)
endfunction()

add_library(gradwire_test_main OBJECT support/main.cpp)
target_link_libraries(gradwire_test_main PRIVATE gradwire_test_support)

foreach(module core memory encode comm share capi)
  add_subdirectory(${module})
endforeach()
if(GRADWIRE_LINALG)
  add_subdirectory(linalg)
endif()
if(GRADWIRE_PROGRAM)
  add_subdirectory(cli)
endif()
