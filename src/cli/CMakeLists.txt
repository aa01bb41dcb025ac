find_package(CLI11 2 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

gradwire_module(job SOURCES cores.cpp job.cpp rank_groups.cpp sigterm.cpp watchdog.cpp
  USES gradwire::mpi fmt::fmt Threads::Threads)

add_executable(gradwire_program)
set_target_properties(gradwire_program PROPERTIES OUTPUT_NAME gradwire)
target_include_directories(gradwire_program PRIVATE "${PROJECT_SOURCE_DIR}/src")
gradwire_compile_options(gradwire_program)
gradwire_precompile(gradwire_program program)

# The commands parse and report. Their modules do the work, apart from these files, which pass over gradients.
gradwire_optimize_lightly(gradwire_program)
set_source_files_properties(bench/contender.cpp bench/exchange_rows.cpp replay/outcome.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_PRECOMPILE_HEADERS ON)

# gradwire_program_sources(SOURCES ... [CUDA_SOURCES ...] [NO_CUDA_SOURCES ...] [USES targets...])
# Adds to bin/gradwire. A subcommand's folder calls it too.
function(gradwire_program_sources)
  cmake_parse_arguments(arg "" "" "SOURCES;CUDA_SOURCES;NO_CUDA_SOURCES;USES" ${ARGN})
  target_sources(gradwire_program PRIVATE ${arg_SOURCES})
  target_link_libraries(gradwire_program PRIVATE ${arg_USES})
  if(GRADWIRE_HAS_CUDA AND arg_CUDA_SOURCES)
    target_sources(gradwire_program PRIVATE ${arg_CUDA_SOURCES})
    target_link_libraries(gradwire_program PRIVATE CUDA::cudart_static)
  else()
    target_sources(gradwire_program PRIVATE ${arg_NO_CUDA_SOURCES})
  endif()
endfunction()

gradwire_program_sources(
  SOURCES command_line.cpp connection.cpp convert.cpp flags.cpp info.cpp main.cpp rank_paths.cpp
          replay/command.cpp replay/outcome.cpp report.cpp
  CUDA_SOURCES cuda/gpu.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::job gradwire::nccl gradwire::share CLI11::CLI11 nlohmann_json::nlohmann_json)

add_subdirectory(message)
add_subdirectory(train)
add_subdirectory(bench)
add_subdirectory(plan)
