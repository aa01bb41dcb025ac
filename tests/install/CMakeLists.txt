# Installs this build, and uses it from outside. The folders here are users' projects, not parts of this one.
set(run "${Python3_EXECUTABLE}" ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME install COMMAND ${run} -k "not cuda and not fetch_content")
add_test(NAME install.fetch_content COMMAND ${run} -k fetch_content)
add_test(NAME install.cuda COMMAND ${run} -k cuda)
foreach(test install install.fetch_content install.cuda)
  gradwire_mpi_properties(${test})
  set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT
    "GRADWIRE_BUILD_DIR=${PROJECT_BINARY_DIR}" "GRADWIRE_VERSION=${PROJECT_VERSION}" "CMAKE_COMMAND=${CMAKE_COMMAND}")
  set_tests_properties(${test} PROPERTIES TIMEOUT 900)
endforeach()
