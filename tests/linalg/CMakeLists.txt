gradwire_test(linalg
  SOURCES blas_test.cpp context_test.cpp elementwise_test.cpp level2_test.cpp solvers_test.cpp stage.cpp
  USES gradwire_linalg)
