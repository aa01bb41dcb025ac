gradwire_module(bench OPENMP
  SOURCES buckets.cpp gradients.cpp verification.cpp measurement.cpp native_rows.cpp nd4j_rows.cpp cpu/floors.cpp
          cpu/machine.cpp
  CUDA_SOURCES cuda/machine.cu cuda/baselines.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_host fmt::fmt)

# Without this the compiler cannot vectorise the checks' selects. Results are the same.
set_source_files_properties(cpu/machine.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)

gradwire_sources(gradwire_program
  SOURCES codec_command.cpp codec_report.cpp contender.cpp exchange_command.cpp exchange_report.cpp
          exchange_rows.cpp local_bench.cpp step_command.cpp
  USES gradwire_bench)

add_subdirectory(memory)
add_subdirectory(linalg)
