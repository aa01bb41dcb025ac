gradwire_module(encode OPENMP
  SOURCES codec.cpp encoder_storage.cpp faults.cpp inspect.cpp layout.cpp message_coder.cpp tensors.cpp
          cpu/coder.cpp cpu/decode_avx2.cpp cpu/encoder.cpp cpu/encode_avx2.cpp cpu/tile_plain.cpp
  CUDA_SOURCES cuda/coder.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
