# Tests of the code in README.md and docs/. pages.py turns the C and C++ blocks into the sources of docs_test.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
file(GLOB_RECURSE quotable "${PROJECT_SOURCE_DIR}/examples/*.c*" "${PROJECT_SOURCE_DIR}/tests/install/*.c*")
add_custom_command(OUTPUT blocks.cpp blocks.c
  COMMAND "${Python3_EXECUTABLE}" -B "${CMAKE_CURRENT_SOURCE_DIR}/pages.py" "${CMAKE_CURRENT_BINARY_DIR}"
  DEPENDS pages.py ${pages} ${quotable}
  VERBATIM)

add_library(docs_c_blocks OBJECT blocks.c)
set_target_properties(docs_c_blocks PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_include_directories(docs_c_blocks PRIVATE .)
target_link_libraries(docs_c_blocks PRIVATE gradwire::gradwire)
gradwire_compile_options(docs_c_blocks)

add_executable(docs_test main.cpp blocks.cpp)
set_target_properties(docs_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_include_directories(docs_test PRIVATE .)
target_link_libraries(docs_test PRIVATE
  docs_c_blocks gradwire::gradwire gradwire::linalg gradwire::mpi gradwire::nccl GTest::gtest)
gradwire_compile_options(docs_test)
target_compile_options(docs_test PRIVATE -O0 -Wno-shadow -Wno-unused-variable -Wno-unused-but-set-variable)

file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/files")
add_test(NAME docs.cpp COMMAND sh -c "rm -rf checkpoints && exec \"$0\"" $<TARGET_FILE:docs_test>
  WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/files")
gradwire_own_mpi_folder(docs.cpp)

add_test(NAME docs.pages COMMAND "${Python3_EXECUTABLE}" ${pytest} test_pages.py test_commands.py
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")

# One MPI rank without a daemon or a network, and no GPU.
set(alone OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_orte_create_session_dirs=0 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self
  OMPI_MCA_osc=^ucx CUDA_VISIBLE_DEVICES=)
set_tests_properties(docs.cpp docs.pages PROPERTIES
  ENVIRONMENT "${alone};GRADWIRE_PROGRAM=$<TARGET_FILE:gradwire_program>" TIMEOUT 600)

# An ordinary interpreter cannot load a sanitized library.
if(NOT GRADWIRE_SANITIZE)
  gradwire_python_test(docs.python "${CMAKE_CURRENT_SOURCE_DIR}/test_python_blocks.py")
  gradwire_python_test(docs.python.newest "${CMAKE_CURRENT_SOURCE_DIR}/test_python_blocks.py")
endif()
