gradwire_test(linalg SOURCES elementwise_test.cpp gemm_test.cpp USES gradwire::linalg)
