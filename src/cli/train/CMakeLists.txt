# Apart from the command, so that tests can run it in one process.
gradwire_module(trainer
  SOURCES dataset.cpp mlp.cpp optimizer.cpp state.cpp trainer.cpp trainer_checkpoint.cpp cpu/kernels.cpp
  CUDA_SOURCES cuda/kernels.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES fmt::fmt ZLIB::ZLIB)

# Without these the compiler cannot vectorise the optimizers' square roots and selects. Results are the same.
set_source_files_properties(cpu/kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)

gradwire_sources(gradwire_program SOURCES command.cpp epochs.cpp sharing_flags.cpp USES gradwire_trainer)
