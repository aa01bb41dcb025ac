# Tests of the Python package. An ordinary interpreter cannot load a sanitized library.
if(GRADWIRE_SANITIZE)
  return()
endif()

# On the CPU each file is an entry, so that CTest can run them side by side and a hang hides nothing else.
# A file with no case for the CPU has "cuda" in its name.
file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.+)\\.py" "python.\\1" test "${file}")
  file(STRINGS "${file}" needs_torch REGEX "importorskip\\(\"torch\"\\)|^(import|from) torch")
  if(test MATCHES "cuda|^python\\.install$")
    continue()
  elseif(needs_torch AND NOT test MATCHES "^python\\.(bench_|recipes$|torchft$|torchtitan$)")
    list(APPEND torch_files "${file}")
  endif()
  if(test MATCHES "^python\\.fsdp(_checkpoints|_outcomes)?$")
    list(APPEND fsdp_files "${file}")
    if(GRADWIRE_OLDEST_TORCH_PYTHON AND GRADWIRE_NEWEST_TORCH_PYTHON)
      continue() # Those two take both of the hook's ways into FSDP.
    endif()
  endif()
  gradwire_python_test(${test} "${file}" -k "not cuda")
endforeach()

# Importing the newest PyTorch takes longer than most files' cases, so one entry has them all. It leaves out the
# cases whose launchers would import it again in each process.
gradwire_python_test(python.newest ${torch_files} -k "not (cuda or torchrun_restarts or either_launcher)")

# The FSDP2 hook reads PyTorch's private names, so it also runs on the oldest version that it supports.
gradwire_python_test(python.oldest ${fsdp_files} -k "not cuda")

# Ranks are slow to start on a GPU, so many files share theirs. These groups can run side by side.
set(install_test "${CMAKE_CURRENT_SOURCE_DIR}/test_install.py")
set(others ${files})
list(REMOVE_ITEM others "${install_test}")
foreach(group ddp fsdp torchft others)
  set(members ${others})
  if(NOT group STREQUAL "others")
    list(FILTER members INCLUDE REGEX "/test_${group}[^/]*$")
    list(REMOVE_ITEM others ${members})
  endif()
  gradwire_python_test(python.cuda.${group} ${members} -k cuda)
  set_tests_properties(python.cuda.${group} PROPERTIES LABELS gpu COST 100)
endforeach()

# With this build's compiler and flags, so that a compiler cache has the wheel's objects already.
gradwire_python_test(python.install "${install_test}")
set(flags "-DGRADWIRE_CUDA=${GRADWIRE_HAS_CUDA} -DGRADWIRE_ALL_GPUS=OFF -DGRADWIRE_WERROR=${GRADWIRE_WERROR}")
set_tests_properties(python.install PROPERTIES ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_ARGS=${flags}")
