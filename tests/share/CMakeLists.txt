gradwire_ranks_test(share
  SOURCES applied_test.cpp bucket_test.cpp budget_test.cpp choice_test.cpp conservation_test.cpp
          lost_peer_test.cpp nd4j_policy_test.cpp nd4j_test.cpp packing_test.cpp rebalance_test.cpp regroup_test.cpp
          regroup_leak_test.cpp scales_test.cpp shaping_test.cpp sharer_test.cpp team_test.cpp traffic_test.cpp
          transaction_test.cpp
  CUDA_SOURCES stream_test.cpp ../support/gpu_counter.cpp
  USES gradwire_share)
target_link_options(share_test PRIVATE LINKER:--wrap=cudaMalloc,--wrap=cudaFree)
# Beside NCCL's kernels, which spin on a shared GPU, each of its many waits would last a round of time slices.
set_tests_properties(share.cuda PROPERTIES RUN_SERIAL ON COST 1000)

if(GRADWIRE_HAS_MPI)
  # Four ranks stand for two nodes, and run two_level.
  foreach(setup mpi_cpu_4 nccl_cuda_4)
    set(suites Applied Buckets Budgets Conservation Rebalancing Regroups Shaping Traffic Transactions)
    if(GRADWIRE_HAS_CUDA)
      list(APPEND suites SharerStreams)
    endif()
    list(TRANSFORM suites REPLACE ".+" "On/\\0.*/${setup}")
    list(JOIN suites : filter)
    gradwire_mpi_test(share.${setup} 4 share_test --mpi-serialized --gtest_filter=${filter})
  endforeach()
  gradwire_mpi_test(share.mpi_cpu_16 16 share_test --mpi --gtest_filter=On/SmallGpt2.*/mpi_cpu_16)
  gradwire_mpi_test(share.mpi_main_thread 3 share_test --mpi --gtest_filter=On/MainThreadOnly.*/mpi_cpu_3)
endif()

if(GRADWIRE_SANITIZE MATCHES thread)
  # The cases in which threads meet. The others would take many minutes here.
  set(cases On/AbsentPeer.*/cpu On/Buckets.*/in_process_cpu_3 On/Buckets.*/in_process_cpu_4
    On/Disagreements.*/in_process_cpu_3 On/Nd4jSharers.*/in_process_cpu_3 On/Transactions.Rollback*/in_process_cpu_3
    Teams.*)
  # These files have none of them, and are not compiled.
  set_source_files_properties(applied_test.cpp conservation_test.cpp lost_peer_test.cpp nd4j_policy_test.cpp
    packing_test.cpp regroup_test.cpp regroup_leak_test.cpp scales_test.cpp shaping_test.cpp traffic_test.cpp
    PROPERTIES HEADER_FILE_ONLY ON)
  list(JOIN cases : filter)
  add_test(NAME share.threads COMMAND share_test --gtest_filter=${filter})
  set_tests_properties(share.threads PROPERTIES ENVIRONMENT GRADWIRE_SOAK_STEPS=100 TIMEOUT 600)
endif()
