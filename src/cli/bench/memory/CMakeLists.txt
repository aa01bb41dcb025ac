gradwire_module(bench_memory
  SOURCES allocations.cpp training.cpp
  CUDA_SOURCES cuda/driver_pool.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::trainer)

gradwire_program_sources(SOURCES command.cpp USES gradwire::bench_memory)
