gradwire_module(share
  SOURCES dense.cpp gather.cpp handshake.cpp phase_clock.cpp sharer.cpp nd4j/exchanger.cpp nd4j/policy.cpp
          nd4j/sizes.cpp
  CUDA_SOURCES cuda/kernels.cu cuda/nd4j_kernels.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::encode gradwire::nd4j gradwire::comm)
add_subdirectory(checkpoint)
