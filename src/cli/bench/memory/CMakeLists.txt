gradwire_module(bench_memory
  SOURCES allocations.cpp training.cpp
  CUDA_SOURCES cuda/driver_pool.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_trainer)

gradwire_sources(gradwire_program SOURCES command.cpp USES gradwire_bench_memory)
