gradwire_test(linalg SOURCES elementwise_test.cpp gemm_test.cpp USES gradwire::linalg)
if(GRADWIRE_PROGRAM)
  gradwire_test(trainer SOURCES trainer_test.cpp USES gradwire::trainer)
endif()
