gradwire_test(capi SOURCES codec_test.cpp USES gradwire::capi gradwire::encode)

add_executable(from_c_test from_c_test.c)
set_target_properties(from_c_test PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_compile_options(from_c_test PRIVATE -Wpedantic)
target_link_libraries(from_c_test PRIVATE gradwire::capi m)
gradwire_compile_options(from_c_test)
add_test(NAME capi.from_c COMMAND from_c_test)

add_test(NAME capi.linkage COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/linkage_test.sh"
  $<TARGET_FILE:gradwire_capi> "${PROJECT_SOURCE_DIR}/include/gradwire/gradwire.h")

# Skipped where the interpreter has no PyTorch. An ordinary one cannot load a sanitized library.
if(NOT GRADWIRE_SANITIZE)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(pytest "${Python3_EXECUTABLE}" -B -m pytest -q -rs -p no:cacheprovider
    "${CMAKE_CURRENT_SOURCE_DIR}/quality_test.py")
  add_test(NAME capi.quality COMMAND ${pytest} -k "not cuda")
  add_test(NAME capi.quality.cuda COMMAND ${pytest} -k cuda)
  set_tests_properties(capi.quality capi.quality.cuda PROPERTIES
    ENVIRONMENT "GRADWIRE_LIBRARY=$<TARGET_FILE:gradwire_capi>"
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped"  # pytest's last line names failures and passes first.
    TIMEOUT 600)
  set_tests_properties(capi.quality.cuda PROPERTIES LABELS gpu)
endif()
