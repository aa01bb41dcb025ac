#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/bench/buckets.hpp"
#include "cli/bench/echo_transport.hpp"
#include "cli/bench/gradients.hpp"
#include "cli/bench/local_bench.hpp"
#include "cli/bench/measurement.hpp"
#include "cli/host.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::bench {
namespace {

/// The gradient, the sums that check it, and room for the Sharer.
constexpr double bytes_per_element = 20;
/// The law must hold to this share of the largest element that a gradient can have.
constexpr float law_tolerance = 1e-4F;

struct StepRow {
  double ms = 0;
  double host_ms = 0;
  double floor_ms = 0;
  std::optional<std::int64_t> launches;
  std::optional<double> bytes;  ///< What the Sharer holds for each element.
  bool verified = false;
};

/// A Sharer whose gradients lie end to end, and are started bucket by bucket. One bucket has the Sharer's
/// defaults. Several have those of the PyTorch layer, which packs the residuals.
class BucketedSharer {
 public:
  BucketedSharer(Machine& machine, const Layout& layout, double bits, View gradient)
      : stream_(machine.stream()),
        tensors_(layout.tensors()),
        sharer_(std::make_shared<EchoTransport>(machine.device()), tensors_,
                {.bits = bits,
                 .exchange = Exchange::gather,
                 .threads = machine.threads(),
                 .pack_residuals = layout.buckets.size() > 1}),
        views_(layout.cut(gradient)) {
    std::size_t first_tensor = 0;
    for (const std::vector<TensorSpec>& tensors : layout.buckets) {
      std::vector<std::size_t> indices(tensors.size());
      std::iota(indices.begin(), indices.end(), first_tensor);
      first_tensor += tensors.size();
      buckets_.push_back(sharer_.bucket(indices));
    }
  }

  void step() {
    for (std::size_t index = 0; index < buckets_.size(); ++index)
      sharer_.start(buckets_[index], views_[index], stream_);
    sharer_.wait(stream_);
  }

  void subtract_residuals(Machine& machine, View sums) {
    sharer_.synchronize(stream_);
    auto* next = sums.as<float>();
    for (const TensorSpec& tensor : tensors_) {
      machine.apply(AddScaled{next, sharer_.residual(tensor.name, stream_).as<float>(), -1}, tensor.elements);
      next += tensor.elements;
    }
  }

 private:
  Stream stream_;
  std::vector<TensorSpec> tensors_;
  Sharer sharer_;
  std::vector<std::vector<View>> views_;
  std::vector<Bucket> buckets_;
};

/// Each step has a new gradient. What all of them left undelivered must be in the residuals, and the last
/// result must have about its gradient's size.
StepRow measure_step(Machine& machine, const Layout& layout, double bits) {
  const Gradients gradients = Gradients::heavy_tailed(machine);
  const Buffer gradient_memory(machine.device(), DType::float32, layout.elements);
  const Buffer owed_memory(machine.device(), DType::float32, layout.elements);
  const View gradient = gradient_memory.view();
  const View owed = owed_memory.view();
  StepRow row;
  gradients.write(0, gradient);
  row.floor_ms = add_ms(machine, owed, gradient);
  row.floor_ms += fill_ms(machine, gradient);
  zero(owed, machine.stream());
  zero(gradient, machine.stream());

  const std::int64_t free_before = machine.free_bytes();
  BucketedSharer sharer(machine, layout, bits, gradient);
  if (machine.device().is_cuda())
    row.bytes =
        static_cast<double>(free_before - machine.free_bytes()) / static_cast<double>(layout.elements);

  const auto take_result = [&] {
    machine.apply(AddScaled{owed.as<float>(), gradient.as<float>(), -1}, layout.elements);
  };
  std::uint64_t number = 0;
  double true_squares = 0;
  std::vector<double> host_ms;
  const auto prepare = [&](bool last) {
    take_result();
    gradients.write(number++, gradient);
    machine.add(owed, gradient);
    if (last) true_squares = machine.digest(gradient, 0).squares;
    synchronize(machine.device(), machine.stream());  // A full queue would hold the host up.
  };
  row.ms = median_ms(machine, layout.elements, prepare, [&] {
    const auto began = std::chrono::steady_clock::now();
    sharer.step();
    host_ms.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count());
  });
  std::ranges::sort(host_ms);
  row.host_ms = host_ms[host_ms.size() / 2];

  const double energy_ratio = machine.digest(gradient, 0).squares / true_squares;
  take_result();
  sharer.subtract_residuals(machine, owed);
  zero(gradient, machine.stream());
  const Differs<float> breaks_law{owed.as<float>(), gradient.as<float>(), law_tolerance * gradients.bound(),
                                  0};
  row.verified = machine.count(breaks_law, layout.elements) == 0 && energy_ratio > 0.01 && energy_ratio < 100;
  row.launches = machine.count_launches([&] { sharer.step(); });
  return row;
}

class BenchStep final : public LocalBench {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench step", "Time a Sharer's whole step without the wire, beside its floor, and verify it",
            "gradwire bench step\ngradwire bench step --model gpt2 --bits 0.25 --json"};
  }

  void declare(Flags& flags) override {
    LocalBench::declare(flags);
    flags.choice("--model", model_, {"all", "flat", "gpt2", "llama"},
                 "Only these tensors; on the CPU, all leaves out llama");
    flags.integer("--elements", elements_, 1, std::int64_t{1} << 40,
                  "The length of the flat tensor [default: 2^27, and 2^25 on the CPU]");
    flags.number("--bits", bits_, min_bits, max_bits, "The budget");
  }

  void check_flags() const override {
    if (elements_ && model_ != "all" && model_ != "flat")
      refuse("--elements is the length of the flat tensor, and --model is " + model_);
  }

 private:
  [[nodiscard]] std::vector<Layout> layouts(bool cuda) const {
    std::vector<Layout> all{Layout::flat(elements_.value_or(1 << (cuda ? 27 : 25))), Layout::gpt2(),
                            Layout::llama()};
    std::erase_if(all, [&](const Layout& layout) {
      return model_ == "all" ? !cuda && layout.name == "llama" : layout.name != model_;
    });
    return all;
  }

  void measure(const Job& job, Machine& machine, Report& report) override {
    std::vector<Row> table;
    std::int64_t wrong = 0;
    for (const Layout& layout : layouts(machine.device().is_cuda())) {
      require_memory(fmt::format("{} needs", layout.name),
                     bytes_per_element * static_cast<double>(layout.elements), machine.device(),
                     machine.free_bytes());
      job.note("measuring " + layout.name);
      const StepRow row = measure_step(machine, layout, bits_);
      wrong += row.verified ? 0 : 1;
      report.json()["rows"].push_back({{"model", layout.name},
                                       {"elements", layout.elements},
                                       {"buckets", layout.buckets.size()},
                                       {"bits", bits_},
                                       {"ms", row.ms},
                                       {"floor_ms", row.floor_ms},
                                       {"ratio", row.ms / row.floor_ms},
                                       {"host_ms", row.host_ms},
                                       {"launches", row.launches ? Json(*row.launches) : Json()},
                                       {"bytes_per_element", row.bytes ? Json(*row.bytes) : Json()},
                                       {"verified", row.verified}});
      table.push_back({layout.name, std::to_string(layout.elements), std::to_string(layout.buckets.size()),
                       fmt::format("{:.3f}", row.ms), fmt::format("{:.3f}", row.floor_ms),
                       fmt::format("{:.2f}", row.ms / row.floor_ms), fmt::format("{:.3f}", row.host_ms),
                       row.launches ? std::to_string(*row.launches) : "-",
                       row.bytes ? fmt::format("{:.2f}", *row.bytes) : "-", row.verified ? "yes" : "NO"});
    }
    report_machine(machine, {{"bits", fmt::format("{}", bits_)}}, report);
    report_wrong_rows(wrong, table.size(), report);
    report.add_table({"model", "elements", "buckets", "ms", "floor", "x floor", "host ms", "launches",
                      "bytes each", "verified"},
                     std::move(table));
  }

  std::string model_ = "all";
  std::optional<std::int64_t> elements_;
  double bits_ = 1;
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_step_command() { return std::make_unique<bench::BenchStep>(); }

}  // namespace gradwire::cli
