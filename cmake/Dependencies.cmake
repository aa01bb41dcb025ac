# Finds what the components need, and sets GRADWIRE_HAS_MPI, GRADWIRE_HAS_NCCL and GRADWIRE_HAS_LINALG.

# gradwire_decide(COMPONENT WHY_NOT NEEDED): WHY_NOT is empty if the component can be built. NEEDED says that the
# program needs it.
function(gradwire_decide component why_not needed)
  if(NOT GRADWIRE_${component})
    set(why_not "this build of gradwire has GRADWIRE_${component} off")
  elseif(why_not AND NOT GRADWIRE_${component} STREQUAL "AUTO")
    message(FATAL_ERROR "GRADWIRE_${component} is ON, but ${why_not}")
  elseif(why_not AND needed)
    message(FATAL_ERROR "The program cannot be built, because ${why_not}. launch/setup installs all that it needs, "
      "and -DGRADWIRE_PROGRAM=OFF builds the libraries alone.")
  endif()
  if(why_not)
    message(STATUS "gradwire: ${component} OFF, because ${why_not}")
    set(GRADWIRE_HAS_${component} OFF PARENT_SCOPE)
  else()
    message(STATUS "gradwire: ${component} ON")
    set(GRADWIRE_HAS_${component} ON PARENT_SCOPE)
  endif()
  set(gradwire_why_no_${component} "${why_not}" PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)

set(why_not "")
if(GRADWIRE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 QUIET COMPONENTS CXX)
  if(NOT MPI_FOUND)
    set(why_not "the build found no MPI (install libopenmpi-dev, or set MPI_HOME)")
  endif()
endif()
gradwire_decide(MPI "${why_not}" "${GRADWIRE_PROGRAM}")

set(why_not "")
set(oldest_nccl 2.27)  # nccl_info checks the loaded library for the same.
if(NOT GRADWIRE_HAS_CUDA)
  set(why_not "${gradwire_why_no_CUDA}")
elseif(GRADWIRE_NCCL)
  find_package(NCCL ${oldest_nccl} QUIET)
  if(NCCL_VERSION AND NCCL_VERSION VERSION_LESS oldest_nccl)
    set(why_not "the build found NCCL ${NCCL_VERSION}, and needs ${oldest_nccl} or newer (set NCCL_ROOT)")
  elseif(NOT NCCL_FOUND)
    set(why_not "the build found no NCCL ${oldest_nccl} or newer (install libnccl-dev, or set NCCL_ROOT)")
  endif()
endif()
gradwire_decide(NCCL "${why_not}" OFF)

set(why_not "")
if(GRADWIRE_LINALG)
  # OpenBLAS by name, with its own cblas.h: the system's default BLAS may be the slow reference one.
  find_library(OPENBLAS_LIBRARY openblas)
  find_path(OPENBLAS_INCLUDE_DIR openblas_config.h
    PATH_SUFFIXES openblas-pthread openblas-openmp openblas-serial openblas)
  find_library(LAPACKE_LIBRARY lapacke)
  find_path(LAPACKE_INCLUDE_DIR lapacke.h)
  if(NOT (OPENBLAS_LIBRARY AND OPENBLAS_INCLUDE_DIR AND LAPACKE_LIBRARY AND LAPACKE_INCLUDE_DIR))
    set(why_not "the build found no OpenBLAS with LAPACKE (install libopenblas-dev and liblapacke-dev)")
  endif()
endif()
gradwire_decide(LINALG "${why_not}" "${GRADWIRE_PROGRAM}")
