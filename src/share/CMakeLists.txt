gradwire_module(share
  SOURCES dense.cpp gather.cpp handshake.cpp phase_clock.cpp sharer.cpp
  CUDA_SOURCES cuda/kernels.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::encode gradwire::comm)
