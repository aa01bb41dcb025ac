gradwire_program_sources(
  SOURCES command.cpp library_rows.cpp rig.cpp streaming_rows.cpp cpu/raw.cpp
  CUDA_SOURCES cuda/raw.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::bench gradwire::linalg gradwire_blas)
