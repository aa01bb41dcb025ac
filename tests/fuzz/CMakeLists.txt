# With GRADWIRE_FUZZ, which tests/fuzz/run sets, each target is a libFuzzer program. Otherwise it is only
# compiled, so that it keeps up with the code that it tests.
option(GRADWIRE_FUZZ "Link the fuzz targets with libFuzzer; needs clang" OFF)
mark_as_advanced(GRADWIRE_FUZZ)

function(gradwire_fuzz_settings target)
  target_include_directories(${target} PRIVATE .. "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PRIVATE gradwire_message_file gradwire_share)
  gradwire_compile_options(${target})
  if(NOT GRADWIRE_FUZZ)
    gradwire_optimize_lightly(${target})
  endif()
endfunction()

add_library(fuzz_entry OBJECT entry.cpp)
gradwire_fuzz_settings(fuzz_entry)

foreach(name array_file native_message native_file nd4j_message checkpoint seeds)
  if(NOT GRADWIRE_FUZZ)
    add_library(fuzz_${name} OBJECT ${name}.cpp)
  elseif(name STREQUAL "seeds")
    add_executable(fuzz_${name} ${name}.cpp)
  else()
    add_executable(fuzz_${name} ${name}.cpp $<TARGET_OBJECTS:fuzz_entry>)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endif()
  gradwire_fuzz_settings(fuzz_${name})
endforeach()
