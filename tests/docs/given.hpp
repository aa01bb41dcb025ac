#pragma once

// What the manual's C++ blocks take for granted. Each is the body of a member function, and may hide any of
// these variables with its own. If a new block needs another, add it here.

#include <gradwire/gradwire.h>
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/allocators.hpp"
#include "gradwire/array_file.hpp"
#include "gradwire/error.hpp"
#include "gradwire/linalg.hpp"
#include "gradwire/mirrored_buffer.hpp"
#include "gradwire/nccl.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::test {

struct Given {
  static constexpr std::int64_t elements = 5000;
  static constexpr std::int64_t size = 100;
  static constexpr std::int64_t rows = 8;
  static constexpr std::int64_t n = 4;
  static constexpr int steps = 3;
  static constexpr float clip_factor = 0.5F;
  static constexpr int rank = 0;
  static constexpr int ranks = 1;
  static constexpr int local_rank = 0;

  std::vector<Buffer> buffers;
  Device device = Device::cpu();
  Stream stream = nullptr;
  NcclId id;

  std::shared_ptr<Transport> transport = in_process_transports(ranks).front();
  std::vector<TensorSpec> tensors{{"a", elements}, {"b", elements}, {"c", elements}, {"d", elements}};
  Sharer sharer{transport, tensors, {.exchange = Exchange::gather}};
  std::array<View, 4> gradients{zeros(elements), zeros(elements), zeros(elements), zeros(elements)};
  std::array<View, 4> updates = gradients;
  std::span<const View> body_gradients = std::span(gradients).first(2);
  std::span<const View> head_gradients = std::span(gradients).last(2);

  View gradient = zeros(elements);
  View residual = zeros(elements);
  View result = zeros(elements);
  float* weight = zeros(1 << 20).as<float>();
  float* bias = zeros(1024).as<float>();
  std::vector<float> weights = std::vector<float>(elements);
  Buffer matrix{device, DType::float32, std::int64_t{784} * 256};

  linalg::Matrix x = linalg::matrix_of(zeros(rows * n), rows, n);
  linalg::Matrix y = linalg::matrix_of(zeros(rows * 2), rows, 2);
  linalg::Matrix w = linalg::matrix_of(zeros(n * 2), n, 2);

  Given() { save("grads.bin", zeros(rows * n), {rows, n}, stream); }

  static void restore_weights(std::span<const std::byte> /*attachment*/) {}

  View zeros(std::int64_t count) {
    const View view = buffers.emplace_back(device, DType::float32, count).view();
    zero(view, stream);
    return view;
  }
};

/// CTest hides the GPUs, since the variables lie on the host. So a block that needs one runs up to there.
template <class Block>
void run_block() {
  try {
    Block().run();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    GTEST_SKIP() << "only compiled: " << error.what();
  }
}

inline void run_c_block(void (*block)(gradwire_transport*, float*, std::int64_t)) {
  gradwire_transport* transport = nullptr;
  ASSERT_EQ(gradwire_transport_create_in_process({GRADWIRE_CPU, 0}, 1, 60, &transport), GRADWIRE_OK);
  std::vector<float> data(Given::elements);
  block(transport, data.data(), Given::elements);
  gradwire_transport_destroy(transport);
}

}  // namespace gradwire::test

// The blocks stand outside the namespace, as a user's code does.
#define CPP_BLOCK(name)                                     \
  struct name : gradwire::test::Given {                     \
    void run();                                             \
  };                                                        \
  TEST(Manual, name) { gradwire::test::run_block<name>(); } \
  void name::run()

#define RUN_C_BLOCK(name)                                          \
  extern "C" void name(gradwire_transport*, float*, std::int64_t); \
  TEST(Manual, name) { gradwire::test::run_c_block(name); }
