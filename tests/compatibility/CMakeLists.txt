# Clients of released versions. They are never edited; a release that adds to the API adds a client.
# tests/install builds and runs them against an installed copy, and tests/cli checks each program.json.

function(gradwire_client target source)
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES
    C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
  target_link_libraries(${target} PRIVATE ${ARGN} Threads::Threads m)
  gradwire_compile_options(${target})
  gradwire_optimize_lightly(${target})
endfunction()

gradwire_client(cpp_client client.cpp gradwire::gradwire)
if(GRADWIRE_HAS_MPI AND GRADWIRE_HAS_LINALG)
  gradwire_client(components_client components_client.cpp gradwire::linalg gradwire::mpi gradwire::nccl)
endif()

# With the old header and today's library, as a program that was compiled then.
gradwire_client(c_client client.c $<LINK_ONLY:gradwire::gradwire>)
target_include_directories(c_client SYSTEM PRIVATE 0.1.0)
add_test(NAME compatibility.c COMMAND sh -c "rm -rf checkpoint && exec \"$0\" checkpoint" $<TARGET_FILE:c_client>)

gradwire_client(c_client_0_2 0.2.0/client.c $<LINK_ONLY:gradwire::gradwire>)
target_include_directories(c_client_0_2 SYSTEM PRIVATE 0.2.0)
add_test(NAME compatibility.c.0.2 COMMAND c_client_0_2)
gradwire_client(cpp_client_0_2 0.2.0/client.cpp gradwire::gradwire)
add_test(NAME compatibility.cpp.0.2 COMMAND cpp_client_0_2)

if(NOT GRADWIRE_SANITIZE)
  gradwire_python_test(compatibility.python "${CMAKE_CURRENT_SOURCE_DIR}")
  gradwire_python_test(compatibility.python.newest "${CMAKE_CURRENT_SOURCE_DIR}")
endif()
