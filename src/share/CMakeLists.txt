gradwire_module(share
  SOURCES arrangement.cpp dense.cpp exchanges.cpp gather.cpp handshake.cpp meter.cpp native_scheme.cpp passes.cpp
          rollback.cpp route.cpp sharded.cpp shards.cpp sharer.cpp steps.cpp two_level.cpp worker.cpp
          nd4j/policy.cpp nd4j/scheme.cpp nd4j/sizes.cpp
  CUDA_SOURCES cuda/kernels.cu cuda/nd4j_kernels.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_encode gradwire_nd4j gradwire_comm)
add_subdirectory(checkpoint)
