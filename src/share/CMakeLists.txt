add_subdirectory(packing)
add_subdirectory(shaping)
gradwire_module(share
  SOURCES phase_timer.cpp scheduler.cpp sharer.cpp sharer_checkpoint.cpp sharer_regroup.cpp
          budget/budgeter.cpp budget/choice.cpp budget/needs.cpp budget/timing.cpp
          plan/allotment.cpp plan/coded_tensors.cpp plan/handshake.cpp plan/ownership.cpp plan/rank_plan.cpp
          plan/route.cpp plan/setup.cpp plan/traffic.cpp
          native/bucket_residuals.cpp native/dense.cpp native/exchanger.cpp native/plain_sum.cpp native/sharded.cpp
          native/store.cpp native/store_checkpoint.cpp native/store_regroup.cpp native/two_level.cpp
          nd4j/policy.cpp nd4j/sizes.cpp nd4j/store.cpp
          ops/launch.cpp
  CUDA_SOURCES nd4j/cuda/kernels.cu ops/cuda/kernels.cu
  NO_CUDA_SOURCES ops/cuda/absent.cpp
  USES gradwire_encode gradwire_nd4j gradwire_comm gradwire_packing gradwire_shaping)
add_subdirectory(checkpoint)
