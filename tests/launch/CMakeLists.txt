# Tests of the scripts in launch/, and of the program across hosts. The interpreter needs pytest and NumPy.
set(pytest "${Python3_EXECUTABLE}" ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME launch COMMAND ${pytest} -k "not cuda and not real_slurm and not real_ssh")
add_test(NAME launch.cuda COMMAND ${pytest} -k cuda)
add_test(NAME launch.slurm COMMAND ${pytest} -k real_slurm)
add_test(NAME launch.ssh COMMAND ${pytest} -k real_ssh)
set_tests_properties(launch launch.cuda launch.slurm launch.ssh PROPERTIES
  ENVIRONMENT "GRADWIRE_PROGRAM=$<TARGET_FILE:gradwire_program>;GRADWIRE_TORCH_PYTHON=${GRADWIRE_TORCH_PYTHON};${python_package}"
  SKIP_RETURN_CODE 77
  TIMEOUT 600)
set_tests_properties(launch.cuda PROPERTIES LABELS gpu)
set_tests_properties(launch launch.cuda PROPERTIES RUN_SERIAL ON)  # Their jobs must start within a short timeout.

set(GRADWIRE_SECOND_MPI "" CACHE PATH "A prefix with Open MPI 5, as .ci/openmpi5 makes, to test the launchers under too")
if(GRADWIRE_SECOND_MPI)
  # The program runs on that library, which has the same ABI. Cases that start no mpirun are left out.
  add_test(NAME launch.jobs.openmpi5 COMMAND ${pytest} --starting-mpirun -k "not cuda and not real_slurm and not real_ssh")
  add_test(NAME launch.ssh.openmpi5 COMMAND ${pytest} -k real_ssh)
  set_tests_properties(launch.jobs.openmpi5 launch.ssh.openmpi5 PROPERTIES
    ENVIRONMENT "GRADWIRE_PROGRAM=$<TARGET_FILE:gradwire_program>;GRADWIRE_SECOND_MPI=${GRADWIRE_SECOND_MPI}"
    SKIP_RETURN_CODE 77
    TIMEOUT 600)
  set_tests_properties(launch.jobs.openmpi5 PROPERTIES RUN_SERIAL ON)
endif()
