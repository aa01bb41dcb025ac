#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <thread>

#include "comm/contexts/node.hpp"
#include "support/devices.hpp"

namespace gradwire::test {

inline void start_afresh() {
  ASSERT_EQ(std::ssize(cuda_info().gpus), node::gpus)
      << "a CUDA function that node.cpp lacks has brought in the real runtime";
  node::reset();
}

/// Checks that a test works on the GPU `named` alone, frees what it made, and leaves its thread as it was.
/// The parameter is the GPU that the thread has chosen beforehand, or node::none.
class Contexts : public testing::TestWithParam<int> {
 protected:
  static constexpr Device named = Device::cuda(2);

  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(start_afresh());
    if (GetParam() != node::none) cudaSetDevice(GetParam());
    resources_ = node::resources();
  }

  void TearDown() override {
    node::Calls contexts = node::contexts();
    contexts.erase(named.index);
    contexts.erase(GetParam());
    EXPECT_THAT(contexts, testing::IsEmpty());
    EXPECT_THAT(node::work(), testing::ElementsAre(testing::Key(named.index)));
    EXPECT_EQ(node::current(), GetParam());
    EXPECT_EQ(node::resources(), resources_ + kept_);
  }

  /// For what a failed transport never frees.
  void expect_kept(int resources) { kept_ = resources; }

  /// Runs `body` twice. What it returns is destroyed first on this thread, and then on a new one, as a
  /// garbage collector may do it.
  template <class Body>
  static void use_and_drop(Body body) {
    static_cast<void>(body());
    std::thread([made = std::shared_ptr(body())]() mutable { made.reset(); }).join();
  }

 private:
  int resources_ = 0;
  int kept_ = 0;
};

}  // namespace gradwire::test
