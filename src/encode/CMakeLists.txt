gradwire_module(encode OPENMP
  SOURCES codec.cpp coder.cpp faults.cpp inspect.cpp layout.cpp ledger.cpp tensors.cpp cpu/backend.cpp
          cpu/decode_avx2.cpp cpu/encoder.cpp cpu/encode_avx2.cpp cpu/tile_plain.cpp
  CUDA_SOURCES cuda/backend.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
