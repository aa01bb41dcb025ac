# Tests of the Python package. An ordinary interpreter cannot load a sanitized library.
if(GRADWIRE_SANITIZE)
  return()
endif()

list(PREPEND pytest "${GRADWIRE_TORCH_PYTHON}")
set(install_test "${CMAKE_CURRENT_SOURCE_DIR}/test_install.py")
set(in_checkout ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}" "--ignore=${install_test}")

add_test(NAME python COMMAND ${in_checkout} -k "not cuda")
add_test(NAME python.cuda COMMAND ${in_checkout} -k cuda)
set_tests_properties(python python.cuda PROPERTIES ENVIRONMENT "${python_package}")
gradwire_own_mpi_folder(python)
set_tests_properties(python PROPERTIES COST 100)
set_tests_properties(python.cuda PROPERTIES LABELS gpu COST 100)

# With this build's compiler and flags, so that a compiler cache has the wheel's objects already.
add_test(NAME python.install COMMAND ${pytest} "${install_test}")
set(flags "-DGRADWIRE_CUDA=${GRADWIRE_HAS_CUDA} -DGRADWIRE_ALL_GPUS=OFF -DGRADWIRE_WERROR=${GRADWIRE_WERROR}")
set_tests_properties(python.install PROPERTIES ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_ARGS=${flags}")

# Without PyTorch or the build back end the whole counts as skipped, unless something failed: pytest's last line
# names failures first and errors last.
set_tests_properties(python python.install PROPERTIES SKIP_REGULAR_EXPRESSION
  "could not import '(torch|scikit_build_core)'.*\n([0-9]+ passed, )?[0-9]+ skipped(, [0-9]+ (deselected|warnings?))* in ")
set_tests_properties(python.cuda PROPERTIES SKIP_REGULAR_EXPRESSION "${all_skipped}")
set_tests_properties(python python.cuda python.install PROPERTIES TIMEOUT 900)
