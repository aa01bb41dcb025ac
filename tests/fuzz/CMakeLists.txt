# With GRADWIRE_FUZZ, which tests/fuzz/run sets, each target is a libFuzzer program. Otherwise it only replays
# its seeds, as the test fuzz.TARGET.
option(GRADWIRE_FUZZ "Link the fuzz targets with libFuzzer; needs clang" OFF)
mark_as_advanced(GRADWIRE_FUZZ)

function(gradwire_fuzz_settings target)
  target_include_directories(${target} PRIVATE .. "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PRIVATE gradwire_message_file gradwire_arrays gradwire_share)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
  gradwire_compile_options(${target})
  if(NOT GRADWIRE_FUZZ)
    gradwire_optimize_lightly(${target})
  endif()
endfunction()

add_library(fuzz_main OBJECT $<IF:$<BOOL:${GRADWIRE_FUZZ}>,entry.cpp,replay.cpp>)
gradwire_fuzz_settings(fuzz_main)
# The other of the two is only compiled, so that it keeps up with the code.
add_library(fuzz_other_main OBJECT $<IF:$<BOOL:${GRADWIRE_FUZZ}>,replay.cpp,entry.cpp>)
gradwire_fuzz_settings(fuzz_other_main)

add_executable(fuzz_seeds seeds.cpp)
gradwire_fuzz_settings(fuzz_seeds)
target_compile_definitions(fuzz_seeds PRIVATE GRADWIRE_CHECKPOINT_SAMPLES="${PROJECT_SOURCE_DIR}/tests/share/checkpoint")
add_test(NAME fuzz.seeds COMMAND sh -c "rm -rf seeds && exec \"$0\" seeds" $<TARGET_FILE:fuzz_seeds>)
set_tests_properties(fuzz.seeds PROPERTIES FIXTURES_SETUP seeds TIMEOUT 600)

foreach(name array_file native_message native_file nd4j_message checkpoint)
  add_executable(fuzz_${name} ${name}.cpp $<TARGET_OBJECTS:fuzz_main>)
  gradwire_fuzz_settings(fuzz_${name})
  if(GRADWIRE_FUZZ)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_test(NAME fuzz.${name} COMMAND fuzz_${name} seeds/${name})
    set_tests_properties(fuzz.${name} PROPERTIES FIXTURES_REQUIRED seeds TIMEOUT 600)
  endif()
endforeach()
