gradwire_sources(gradwire_program
  SOURCES command.cpp library_rows.cpp rig.cpp streaming_rows.cpp cpu/raw.cpp
  CUDA_SOURCES cuda/raw.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_bench gradwire_blas)
