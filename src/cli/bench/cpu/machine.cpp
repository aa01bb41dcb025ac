#include "cli/bench/machine.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "cli/bench/cpu/floors.hpp"
#include "cli/host.hpp"

namespace gradwire::cli::bench {
namespace {

/// Calls body(part, first, count) for one part of the elements on each thread. Parts start at whole rows.
template <class Body>
void split(int threads, std::int64_t elements, Body body) {
  constexpr std::int64_t grain = 64 * Recipe::row_length;
  const std::int64_t grains = (elements + grain - 1) / grain;
  const auto parts = static_cast<int>(std::clamp<std::int64_t>(grains, 1, threads));
#pragma omp parallel for num_threads(parts) schedule(static)
  for (int part = 0; part < parts; ++part) {
    const std::int64_t first = grains * part / parts * grain;
    body(part, first, std::min(grains * (part + 1) / parts * grain, elements) - first);
  }
}

/// A branch for each element. Each thread lists its own hits, and the lists are then joined.
class PlainLoop final : public Baseline {
 public:
  explicit PlainLoop(int threads) : lists_(threads) {}

  [[nodiscard]] std::string name() const override { return "plain-loop"; }

  void encode(View values, ConstView gradient, float threshold, View entries) override {
    auto* residual = values.as<float>();
    const auto* added = gradient.as<float>();
    auto* list = entries.as<std::int32_t>();
    std::ranges::fill(lists_, std::pair(list, list));
    split(static_cast<int>(lists_.size()), values.size, [=, this](int part, auto first, auto count) {
      std::int32_t* end = list + first;
      for (std::int64_t index = first; index < first + count; ++index) {
        float value = residual[index] + added[index];
        if (std::abs(value) >= threshold) {
          *end++ = static_cast<std::int32_t>(value > 0 ? index + 1 : -(index + 1));
          value -= std::copysign(threshold, value);
        }
        residual[index] = value;
      }
      lists_[part] = {list + first, end};
    });
    listed_ = 0;
    for (const auto& [start, end] : lists_) {
      std::memmove(list + listed_, start, (end - start) * sizeof *list);
      listed_ += end - start;
    }
  }

  [[nodiscard]] std::int64_t listed() override { return listed_; }

 private:
  std::vector<std::pair<std::int32_t*, std::int32_t*>> lists_;
  std::int64_t listed_ = 0;
};

class CpuMachine final : public Machine {
 public:
  explicit CpuMachine(int threads) : threads_(threads) {}

  [[nodiscard]] Device device() const override { return Device::cpu(); }
  [[nodiscard]] Stream stream() const override { return nullptr; }
  [[nodiscard]] int threads() const override { return threads_; }
  [[nodiscard]] std::string name() const override { return cpu_model(); }
  [[nodiscard]] std::int64_t free_bytes() const override { return free_host_bytes(); }

  void add(View sums, ConstView values) override {
    split(threads_, sums.size, [&](int, auto first, auto count) {
      add_on_cpu(sums.slice(first, count), values.slice(first, count));
    });
  }

  void fill(View target) override {
    split(threads_, target.size,
          [&](int, auto first, auto count) { fill_on_cpu(target.slice(first, count)); });
  }

  void generate(const Recipe& recipe, View gradient) override {
    with_gradient_type(gradient.dtype, [&]<class T>(T) {
      T* values = gradient.as<T>();
      split(threads_, gradient.size, [&](int, auto first, auto count) {
        for (std::int64_t start = first; start < first + count; start += Recipe::row_length) {
          const Recipe::Row row = recipe.row(start / Recipe::row_length);
          const std::int64_t length = std::min<std::int64_t>(Recipe::row_length, gradient.size - start);
          for (std::int64_t i = 0; i < length; ++i) values[start + i] = narrow<T>(row.factor * row.values[i]);
        }
      });
    });
  }

  void apply(const Pass& pass, std::int64_t elements) override {
    split(threads_, elements, [&](int, auto first, auto count) {
      std::visit(
          [=](auto change) {
            for (std::int64_t index = first; index < first + count; ++index) change(index);
          },
          pass);
    });
  }

  [[nodiscard]] std::int64_t count(const Question& question, std::int64_t elements) override {
    std::atomic<std::int64_t> total{0};
    split(threads_, elements, [&](int, auto first, auto count) {
      total += std::visit(
          [=](auto ask) {
            std::int64_t yes = 0;
            for (std::int64_t index = first; index < first + count; ++index) yes += ask(index) ? 1 : 0;
            return yes;
          },
          question);
    });
    return total;
  }

  [[nodiscard]] Digest digest(ConstView values, std::int64_t offset) override {
    std::vector<Digest> parts(threads_);
    with_gradient_type(values.dtype, [&]<class T>(T) {
      const T* data = values.as<T>();
      split(threads_, values.size, [&](int part, auto first, auto count) {
        Digest sums;
        for (std::int64_t i = first; i < first + count; ++i) sums.take(offset + i, widen(data[i]));
        parts[part] = sums;
      });
    });
    Digest total;
    for (const Digest& part : parts) total.join(part);
    return total;
  }

  [[nodiscard]] std::vector<double> time(int calls, const Prepare& prepare, const Work& work) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> times;
    for (int call = 1; call <= calls; ++call) {
      prepare(call == calls);
      const Clock::time_point start = Clock::now();
      work();
      times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    }
    return times;
  }

  [[nodiscard]] std::vector<std::unique_ptr<Baseline>> baselines() override {
    std::vector<std::unique_ptr<Baseline>> all;
    all.push_back(std::make_unique<PlainLoop>(threads_));
    return all;
  }

 private:
  int threads_;
};

}  // namespace

std::unique_ptr<Machine> make_cpu_machine(int threads) { return std::make_unique<CpuMachine>(threads); }

}  // namespace gradwire::cli::bench
