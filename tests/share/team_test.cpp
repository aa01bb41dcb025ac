// A GPU's team runs on threads here, so that its barriers and its order of operations are tested without one.

#include <barrier>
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
  void prefetch(const void* /*address*/) const {}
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

/// The results, residuals and state of some steps of one rank, whose exchange rounds to halves.
Floats trace_of(const std::shared_ptr<const shaping::Runner>& runner) {
  const std::vector<TensorSpec> tensors{{"matrix", 70 * 67, DType::float32, {70, 67}},
                                        {"in parts", 12 * 580, DType::float32, {12, 580}},
                                        {"blocks", 4096 + 131},
                                        {"bias", 5}};
  const shaping::State state(Device::cpu(), tensors);
  std::vector<Floats> gradients;
  std::vector<Floats> residuals(2 * tensors.size());
  std::vector<View> views;
  std::vector<shaping::Member> members;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const shaping::Geometry geometry(tensors[index]);
    views.push_back(view_of(gradients.emplace_back(tensors[index].elements)));
    residuals[index].resize(tensors[index].elements);
    residuals[tensors.size() + index].resize(shaping::scratch_elements(geometry));
    members.push_back({geometry, state.matrix(index), residuals[tensors.size() + index].data()});
    members.back().matrix.residual = residuals[index].data();
  }
  StepStatus status;
  ScratchPool pool(Device::cpu());
  shaping::Stage stage(pool, runner, members, &status);

  Floats trace;
  GradientSource source(Pattern::heavy_tailed, tensors[1].elements, 1);
  for (int step = 0; step < 2; ++step) {
    for (Floats& gradient : gradients) source.fill(gradient, 1);
    const std::span<const View> coded = stage.split(views, nullptr);
    for (std::size_t index = 0; index < coded.size(); ++index) {
      for (std::int64_t at = 0; at < coded[index].size; ++at) {
        float& value = coded[index].as<float>()[at];
        const float sum = value + (index < tensors.size() ? residuals[index][at] : 0);
        value = std::round(2 * sum) / 2;
        residuals[index][at] = sum - value;
      }
    }
    stage.join(nullptr);
    for (const Floats& values : gradients) trace.insert(trace.end(), values.begin(), values.end());
  }
  for (const Floats& values : residuals) trace.insert(trace.end(), values.begin(), values.end());
  EXPECT_EQ(count_nan(trace), 0);
  for (const auto& words : state.words(nullptr)) {
    for (const native::Word word : words)
      trace.insert(trace.end(), {static_cast<float>(word >> 16), static_cast<float>(word & 0xFFFF)});
  }
  return trace;
}

TEST(Teams, ManyLanesGiveTheBitsOfOneThread) {
  EXPECT_TRUE(same_bits(trace_of(std::make_shared<ThreadRunner>()),
                        trace_of(shaping::make_runner(Device::cpu(), 1))));
}

}  // namespace
}  // namespace gradwire::test
