# Tests of the scripts in launch/, and of the program across hosts. The interpreter needs pytest and NumPy.
set(pytest "${Python3_EXECUTABLE}" ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME launch COMMAND ${pytest} -k "not cuda and not real_slurm and not real_ssh")
add_test(NAME launch.cuda COMMAND ${pytest} -k cuda)
add_test(NAME launch.slurm COMMAND ${pytest} -k real_slurm)
add_test(NAME launch.ssh COMMAND ${pytest} -k real_ssh)
set_tests_properties(launch launch.cuda launch.slurm launch.ssh PROPERTIES
  ENVIRONMENT "GRADWIRE_PROGRAM=$<TARGET_FILE:gradwire_program>"
  SKIP_RETURN_CODE 77
  TIMEOUT 600)
set_tests_properties(launch.cuda PROPERTIES LABELS gpu)
set_tests_properties(launch launch.cuda PROPERTIES RUN_SERIAL ON)  # Their jobs must start within a short timeout.
