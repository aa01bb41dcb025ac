#include <future>

#include "linalg/engine.hpp"
#include "linalg/stage.hpp"
#include "support/heap_counter.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

using namespace linalg;  // NOLINT(google-build-using-namespace): the test calls all of it.
using Values = std::vector<Scalar>;

/// A library that takes scratch, and then returns `info` or, without one, fails.
class FaultySolver final : public linalg::detail::Solver {
 public:
  explicit FaultySolver(std::optional<int> info) : info_(info) {}

  int run(const linalg::detail::SolverCall& /*call*/, Workspace& workspace, Workspace& /*host*/) override {
    Workspace::Scope scope(workspace);
    static_cast<void>(scope.allocate(DType::uint8, 1000));
    if (!info_) throw Error(ErrorCode::device, "injected");
    return *info_;
  }

 private:
  std::optional<int> info_;
};

/// The factors and pivots of `count` matrices, from a context and a stream of its own.
std::vector<double> factor_many(Device device, int count, unsigned seed) {
  constexpr std::int64_t n = 12;
  std::mt19937 random(seed);
  std::vector<double> entries(count * n * n);
  for (double& entry : entries) entry = static_cast<double>(random());
  const OwnedStream stream(device);
  Context context(device, stream.get());
  const Buffer matrices = upload(entries, device);
  const Buffer pivots(device, DType::int64, count * n);
  for (int i = 0; i < count; ++i) {
    const Matrix a = matrix_of(matrices.view().slice(i * n * n, n * n), n, n);
    EXPECT_TRUE(getrf(context, a, pivots.view().slice(i * n, n)).ok());
  }
  entries = download<double>(matrices.view(), stream.get());
  for (const auto row : download<std::int64_t>(pivots.view(), stream.get())) entries.push_back(row);
  return entries;
}

using Contexts = LinalgTest;

TEST_P(Contexts, TwoThreadsWithTheirOwnGetTheSerialResults) {
  auto first = std::async(std::launch::async, factor_many, device(), 100, 1);
  auto second = std::async(std::launch::async, factor_many, device(), 100, 2);
  const std::array together{first.get(), second.get()};
  EXPECT_TRUE(together[0] == factor_many(device(), 100, 1));
  EXPECT_TRUE(together[1] == factor_many(device(), 100, 2));
}

TEST_P(Contexts, RoutinesQueueBehindTheStreamAndOnlyThoseThatReturnAValueWait) {
  const View memory = place(DType::float32, Values(16));
  const View pivots = place(DType::int64, {0, 0});
  const Matrix a = matrix_of(memory.slice(0, 4), 2, 2);
  const Matrix square = matrix_of(memory.slice(4, 4), 2, 2);
  const Vector y = vector_of(memory.slice(8, 2));
  const auto queue = [&](double corner) {
    fill(context(), a, 1);
    set(context(), a, 1, 1, corner);  // Its value is gone before the stream reaches it.
    gemm(context(), 1, a, a, 0, square);
    gemv(context(), Op::none, 1, square, a.row(0), 0, y);
    dot(context(), y, y, memory.slice(10, 1));
    reduce(context(), Reduction::sum, square, memory.slice(11, 1));
  };
  // Loading a kernel at its first launch may wait for the device.
  queue(3);
  EXPECT_TRUE(getrf(context(), a, pivots).ok());

  Stall stall(device(), Seconds(3), stream());
  queue(2);
  EXPECT_FALSE(stall.has_expired());
  stall.release();
  EXPECT_EQ(values_of(memory.slice(4, 8)), (Values{2, 3, 3, 5, 5, 8, 89, 13}));

  const Stall briefly(device(), Seconds(0.05), stream());
  queue(1);
  EXPECT_EQ(getrf(context(), a, pivots), (Outcome{Outcome::Status::singular, 2}));
}

TEST_P(Contexts, WarmCallsAllocateNothing) {
  const View memory = place(DType::complex64, {4, 1, 1, 3, 0, 0, 0, 0, 1, 1, 0, 0});
  const Matrix a = matrix_of(memory.slice(0, 4), 2, 2);
  const Matrix other = matrix_of(memory.slice(4, 4), 2, 2);
  const Vector x = vector_of(memory.slice(8, 2));
  const Vector y = vector_of(memory.slice(10, 2));
  const Vector values = vector_of(place(DType::float32, {0, 0}));
  const View pivots = place(DType::int64, {0, 0});
  const auto step = [&] {
    gemv(context(), Op::adjoint, 1, a, x, 0, y);
    gemm(context(), Op::adjoint, Op::none, 1, a.transposed(), a, 0, other);
    const bool solved = getrf(context(), other, pivots).ok();
    getrs(context(), Op::none, other, pivots, matrix_of(y));
    return solved && syev(context(), Triangle::lower, a, values, other).ok() &&
           reduce(context(), Reduction::min, matrix_of(values)) > 0 && nrm2(context(), y) > 0;
  };
  ASSERT_TRUE(step());
  // The GPU's libraries use the heap as they like.
  const auto allocations = [] {
    return buffer_allocations() + (device().is_cuda() ? 0 : heap_allocations());
  };
  const std::int64_t before = allocations();
  const bool solved = step();
  EXPECT_EQ(allocations(), before);
  EXPECT_TRUE(solved);
}

// A GPU gets fewer calls, which its sanitizers would make slow.
TEST_P(Contexts, ManyCallsInPlaceLeaveNothingBehind) {
  const int calls = device().is_cuda() ? 1000 : 100'000;
  const Matrix counter = matrix_of(place(DType::float32, {0, 0}), 1, 2);
  const Matrix ones = matrix_of(place(DType::float32, {1, 1, 1, 1}), 2, 2);
  const Vector y = vector_of(place(DType::float32, {0, 0}));
  const auto run = [&](int count) {
    for (int call = 0; call < count; ++call) {
      apply(context(), Binary::add, counter, 1, counter);
      gemv(context(), Op::none, 1, ones, ones.row(0), 1, y);
    }
  };
  run(1);
  const std::int64_t buffers = buffer_allocations();
  const std::int64_t heap = heap_allocations();
  run(calls - 1);
  EXPECT_TRUE(device().is_cuda() || heap_allocations() == heap);
  EXPECT_EQ(buffer_allocations(), buffers);
  EXPECT_EQ(values_of(counter.storage), Values(2, calls));
  EXPECT_EQ(values_of(y.storage), Values(2, 2 * calls));
}

TEST_P(Contexts, FailuresOfTheLibraryAreNotOutcomesAndLeakNothing) {
  const Matrix a = matrix_of(place(DType::float64, {2, 1, 1, 2}), 2, 2);
  const Vector values = vector_of(place(DType::float64, {7, 7}));
  const auto solve = [&] { return syev(context(), Triangle::upper, a, values, a); };
  auto& engine = linalg::detail::Engine::of(context());
  auto library = std::exchange(engine.solver, std::make_unique<FaultySolver>(1));
  EXPECT_EQ(solve(), (Outcome{Outcome::Status::not_converged, 1}));
  EXPECT_EQ(values_of(a.storage), (Values{2, 1, 1, 2}));
  EXPECT_EQ(values_of(values.storage), (Values{7, 7}));

  const std::int64_t before = buffer_allocations();
  engine.solver = std::make_unique<FaultySolver>(-4);
  EXPECT_THAT(solve, fails_with(ErrorCode::device, "syev: the library refused its argument 4"));
  engine.solver = std::make_unique<FaultySolver>(std::nullopt);
  EXPECT_THAT(solve, fails_with(ErrorCode::device, "injected"));
  EXPECT_EQ(buffer_allocations(), before);
  EXPECT_EQ(engine.workspace.stats().offset + engine.workspace.stats().spilled, 0);

  engine.solver = std::move(library);
  EXPECT_TRUE(solve().ok());
  EXPECT_NEAR(values_of(values.storage)[1].real(), 3, 1e-14);
}

TEST_P(Contexts, AFailedCreationCanBeRetriedAndAMovedContextSaysSo) {
  EXPECT_THAT([] { return Context(Device::cuda(99), nullptr); },
              fails_with(ErrorCode::unavailable, "cuda:99"));
  const Matrix a = matrix_of(place(DType::float32, {5}), 1, 1);
  Context moved = std::move(context());
  EXPECT_EQ(get(moved, a, 0, 0), Scalar(5));
  expect_refusal("the context was moved from", [&] { clear(context(), a); });
  expect_refusal("threads must be at least 1, not 0", [] { set_cpu_threads(0); });
}

GRADWIRE_ON_ALL_DEVICES(Contexts);

}  // namespace
}  // namespace gradwire::test
