// The shaping stage alone. A GPU's team runs on threads here, so that its barriers and its order of
// operations are tested without one.

#include <barrier>
#include <bit>
#include <numeric>
#include <thread>

#include "memory/records.hpp"
#include "share/shaping/passes.hpp"
#include "share/shaping/stage.hpp"
#include "share/sharer_rig.hpp"

namespace gradwire::test {
namespace {

using shaping::team_lanes;

struct ThreadBlock {
  int index;
  std::barrier<>* all;
  float* sums;

  [[nodiscard]] int lane() const { return index; }
  template <int Floats>
  void start_copy(const float* from, float* to) const {
    EXPECT_EQ((reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to)) % (4 * Floats),
              0);
    std::copy_n(from, Floats, to);
  }
  void barrier() const { all->arrive_and_wait(); }
  [[nodiscard]] float* partial_sums() const { return sums; }
};

class ThreadRunner final : public shaping::Runner {
 public:
  void run(const shaping::Pass& pass, std::span<const shaping::Job> jobs, Stream /*stream*/) const override {
    std::visit([&](const auto& chosen) { run_jobs(chosen, jobs); }, pass);
  }

 private:
  template <class Kind>
  static void run_jobs(const Kind& pass, std::span<const shaping::Job> jobs) {
    // As shared memory may, each job's scratch starts as NaN.
    std::vector<typename Kind::Scratch> scratch(jobs.size());
    std::ranges::fill(std::as_writable_bytes(std::span(scratch)), std::byte{0xFF});
    std::barrier<> all(team_lanes);
    std::array<float, team_lanes> sums{};
    std::array<std::jthread, team_lanes> lanes;
    for (int lane = 0; lane < team_lanes; ++lane) {
      lanes[lane] = std::jthread([&, lane] {
        const shaping::LaneTeam<ThreadBlock> team{{lane, &all, sums.data()}};
        for (std::size_t job = jobs.size(); job-- > 0;) pass(team, scratch[job], jobs[job]);
      });
    }
  }
};

/// One rank's stage, without an exchange.
struct StageRig {
  StageRig(std::vector<TensorSpec> specs, const std::shared_ptr<const shaping::Runner>& runner)
      : tensors(std::move(specs)), state(Device::cpu(), tensors), residuals(2 * tensors.size()) {
    std::vector<shaping::Member> members;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const shaping::Geometry geometry(tensors[index]);
      views.push_back(view_of(gradients.emplace_back(tensors[index].elements)));
      residuals[index].resize(tensors[index].elements);
      residuals[tensors.size() + index].resize(shaping::scratch_elements(geometry));
      members.push_back({geometry, state.matrix(index), residuals[tensors.size() + index].data()});
      members.back().matrix.residual = residuals[index].data();
      pooled += shaping::pooled_elements(geometry);
    }
    stage.emplace(pool, runner, members, &status);
  }

  /// Rounds each remainder and side with `round`. The scratch starts as NaN.
  template <class Round>
  void step(Round round) {
    std::fill_n(pool.floats(pooled)->view().as<float>(), pooled, NAN);
    const std::span<const View> coded = stage->split(views, nullptr);
    for (std::size_t index = 0; index < coded.size(); ++index) {
      for (std::int64_t at = 0; at < coded[index].size; ++at) {
        float& value = coded[index].as<float>()[at];
        const float sum = value + (index < tensors.size() ? residuals[index][at] : 0);
        value = round(index, sum);
        residuals[index][at] = sum - value;
      }
    }
    stage->join(nullptr);
  }

  std::vector<TensorSpec> tensors;
  shaping::State state;
  std::vector<Floats> gradients;
  std::vector<Floats> residuals;
  std::vector<View> views;
  StepStatus status;
  ScratchPool pool{Device::cpu()};
  std::int64_t pooled = 0;
  std::optional<shaping::Stage> stage;
};

/// The results, residuals and state of some steps, which round to halves.
Floats trace_of(const std::shared_ptr<const shaping::Runner>& runner) {
  StageRig rig({{"matrix", 70 * 67, DType::float32, {70, 67}},
                {"rows in parts", 12 * 580, DType::float32, {12, 580}},
                {"columns in parts", 520 * 9, DType::float32, {520, 9}},
                {"blocks", 4096 + 131},
                {"bias", 5}},
               runner);
  Floats trace;
  GradientSource source(Pattern::heavy_tailed, 12 * 580, 1);
  // Half of the first matrix's rows become quiet, and then half of those have a burst.
  for (const int quiet_rows : {0, 32, 16, 32}) {
    for (Floats& gradient : rig.gradients) source.fill(gradient, 1);
    for (int index = 0; index < quiet_rows * 67; ++index) rig.gradients[0][index] *= 1e-6F;
    rig.step([](std::size_t /*view*/, float sum) { return std::round(2 * sum) / 2; });
    for (const Floats& values : rig.gradients) trace.insert(trace.end(), values.begin(), values.end());
  }
  for (const Floats& values : rig.residuals) trace.insert(trace.end(), values.begin(), values.end());
  EXPECT_EQ(count_nan(trace), 0);
  for (const auto& words : rig.state.words(nullptr)) {
    for (const native::Word word : words)
      trace.insert(trace.end(), {static_cast<float>(word >> 16), static_cast<float>(word & 0xFFFF)});
  }
  return trace;
}

TEST(Stages, OrthonormalDirectionsTakeWhatLiesAlongEitherAxisOnce) {
  constexpr int rows = 600;
  constexpr int columns = 1100;
  StageRig rig({{"w", rows * columns, DType::float32, {rows, columns}}},
               shaping::make_runner(Device::cpu(), 1));
  std::mt19937 random(1);
  const auto signs = [&](int count) {
    Floats values(count);
    for (float& value : values) value = random() % 2 == 0 ? 1 : -1;
    return values;
  };
  const std::array down{signs(rows), signs(rows)};
  const std::array across{signs(columns), signs(columns)};
  double remainder = 0;
  for (int step = 0; step < 10; ++step) {
    const Floats new_down = signs(rows);
    const Floats new_across = signs(columns);
    for (int index = 0; index < rows * columns; ++index) {
      const auto [row, column] = std::div(index, columns);
      rig.gradients[0][index] = (down[0][row] * across[0][column]) + (down[1][row] * new_across[column]) +
                                (new_down[row] * across[1][column]);
    }
    remainder = 0;
    rig.step([&](std::size_t view, float sum) {
      remainder += view == 0 ? sum * sum : 0;
      return sum;
    });
  }
  EXPECT_LT(std::sqrt(remainder), 0.05 * norm(rig.gradients[0]));

  for (const shaping::Lines& lines : rig.state.matrix(0).axes) {
    EXPECT_GE(std::popcount(lines.progress->found), 2);
    for (int pair = 0; pair < lines.directions * lines.directions; ++pair) {
      const auto [one, other] = std::div(pair, lines.directions);
      const float* first = lines.basis + (one * lines.count);
      const bool found = ((lines.progress->found >> one) & 1) != 0;
      EXPECT_NEAR(std::inner_product(first, first + lines.count, lines.basis + (other * lines.count), 0.0),
                  one == other && found ? 1 : 0, 0.02);
    }
  }
}

TEST(Stages, AGradientWithoutAZeroMakesAllElementsLiveAtOnce) {
  constexpr int rows = 520;
  constexpr int columns = 70;
  for (const int zero_at : {-1, 0, (rows * columns) - 1}) {
    StageRig rig({{"w", rows * columns, DType::float32, {rows, columns}}},
                 shaping::make_runner(Device::cpu(), 1));
    std::ranges::fill(rig.gradients[0], 1);
    if (zero_at >= 0) rig.gradients[0][zero_at] = 0;
    rig.step([](std::size_t view, float sum) { return view == 0 ? 0 : sum; });
    EXPECT_THAT(std::span(rig.state.matrix(0).live, rows / 8 * columns),
                testing::Each(zero_at < 0 ? 0xFF : 0));
  }
}

TEST(Teams, ManyLanesGiveTheBitsOfOneThread) {
  EXPECT_TRUE(same_bits(trace_of(std::make_shared<ThreadRunner>()),
                        trace_of(shaping::make_runner(Device::cpu(), 1))));
}

}  // namespace
}  // namespace gradwire::test
