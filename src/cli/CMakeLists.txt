find_package(CLI11 2 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(ZLIB REQUIRED)

# The program's modules name none of gradwire's libraries: it links them with the shared ones, and tests with the
# static ones.
gradwire_module(host SOURCES host.cpp USES gradwire_units fmt::fmt)
gradwire_module(job SOURCES job.cpp signals.cpp watchdog.cpp
  USES gradwire_host MPI::MPI_CXX fmt::fmt Threads::Threads)

add_executable(gradwire_program)
set_target_properties(gradwire_program PROPERTIES OUTPUT_NAME gradwire)
target_include_directories(gradwire_program PRIVATE "${PROJECT_SOURCE_DIR}/src")
gradwire_compile_options(gradwire_program)
gradwire_precompile(gradwire_program program)

# The commands parse and report. Their modules do the work, apart from these files, which pass over gradients.
gradwire_optimize_lightly(gradwire_program)
set_source_files_properties(bench/contender.cpp bench/exchange_rows.cpp replay/outcome.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)

gradwire_sources(gradwire_program
  SOURCES command_line.cpp connection.cpp convert.cpp flags.cpp info.cpp main.cpp paths.cpp plan.cpp
          replay/command.cpp replay/outcome.cpp report.cpp sharing_report.cpp
  CUDA_SOURCES cuda/gpu.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_commands gradwire_job CLI11::CLI11 nlohmann_json::nlohmann_json)

add_subdirectory(message)
add_subdirectory(train)
add_subdirectory(bench)

# As in a component, the static modules come last, and give only the helpers that plan and the benchmarks need.
target_link_libraries(gradwire_program PRIVATE
  gradwire::mpi gradwire::nccl gradwire::linalg gradwire::gradwire
  $<LINK_ONLY:gradwire_shaping> $<LINK_ONLY:gradwire_linalg>)
