#include <fmt/core.h>

#include "cli/bench/codec_rows.hpp"
#include "cli/bench/local_bench.hpp"
#include "cli/float_input.hpp"
#include "cli/host.hpp"
#include "gradwire/nd4j.hpp"

namespace gradwire::cli::bench {
namespace {

constexpr std::int64_t most_elements = std::int64_t{1} << 40;

/// Leaves float32 room for sums over steps and ranks.
constexpr float largest_input = 1e30F;

class BenchCodec final : public LocalBench {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench codec", "Time the codecs beside their floors and baselines, and verify each result",
            "gradwire bench codec\ngradwire bench codec --elements 2^27 --codec native --bits 1 --json"};
  }

  void declare(Flags& flags) override {
    LocalBench::declare(flags);
    flags.integer("--elements", elements_, 1, most_elements,
                  "Only this size, such as 4096, 1e8 or 2^31+5 [default: two sizes, and GPT-2's tensors]");
    flags.text("--input", "FILE", input_, "Take the data from a .npy file or an ND4J stream");
    declare_read_options(flags, read_options_);
    flags.choice("--codec", codec_, {"all", "native", "nd4j"},
                 "Only these rows; nd4j includes the baselines");
    flags.number("--bits", bits_, min_bits, max_bits, "Only this native budget [default: 0.125 to 2]");
  }

  void check_flags() const override {
    if (bits_ && codec_ == "nd4j") refuse("--bits is a budget of the native codec, and --codec is nd4j");
    if (read_options_.as_bfloat16 && input_.empty()) refuse("--as-bfloat16 needs --input");
  }

 private:
  void measure(const Job& job, Machine& machine, Report& report) override {
    std::vector<Measurement> rows;
    if (!input_.empty()) {
      ArrayReader file = open_floats(input_, read_options_);
      const std::int64_t elements = elements_.value_or(file.size());
      if (file.size() == 0) refuse(fmt::format("'{}' has no elements", input_));
      if (elements > file.size()) {
        refuse(fmt::format("--elements is {}, but '{}' has only {}", elements, input_, file.size()));
      }
      check_size(job, machine, elements);
      const Gradients recorded = Gradients::recorded(machine, file, elements);
      if (recorded.bound() >= largest_input) {
        refuse(fmt::format(
            "'{}' holds a value of size {}; all must be under {}, or the benchmark's sums overflow", input_,
            recorded.bound(), largest_input));
      }
      sweep(job, machine, recorded, elements, rows);
    } else {
      const Gradients gaussian = Gradients::gaussian(machine);
      const Gradients heavy_tailed = Gradients::heavy_tailed(machine);
      for (const std::int64_t elements : sizes(machine.device())) {
        check_size(job, machine, elements);
        sweep(job, machine, gaussian, elements, rows);
        sweep(job, machine, heavy_tailed, elements, rows);
      }
      if (!elements_ && with_native()) compare_buckets(job, machine, heavy_tailed, rows);
    }
    report_rows(machine, rows, report);
  }

  [[nodiscard]] bool with_native() const { return codec_ != "nd4j"; }
  [[nodiscard]] bool with_nd4j(std::int64_t elements) const {
    return codec_ != "native" && elements <= nd4j::max_elements;
  }

  [[nodiscard]] std::vector<std::int64_t> sizes(Device device) const {
    if (elements_) return {*elements_};
    if (device.is_cuda()) return {1 << 22, 1 << 27};
    return {1 << 20, 1 << 25};
  }

  [[nodiscard]] std::vector<Budget> budgets() const {
    const std::vector<DType> all{DType::float32, DType::bfloat16, DType::float16};
    if (bits_) return {{*bits_, all}};
    return {{2}, {1, all}, {0.5}, {0.25}, {0.125}};
  }

  void check_size(const Job& job, const Machine& machine, std::int64_t elements) const {
    if (codec_ != "native" && !with_nd4j(elements)) {
      const std::string why = fmt::format("ND4J's formats hold at most {} elements", nd4j::max_elements);
      if (!with_native()) refuse(why);
      job.note(why + ", so their rows and the baselines' are left out");
    }
    // Float32 arrays, messages, and on the CPU the copies that wait to be inspected.
    const std::int64_t each = (with_nd4j(elements) ? 24 : 18) + static_cast<std::int64_t>(bits_.value_or(2)) +
                              (input_.empty() ? 0 : 4) + (machine.device().is_cuda() ? 0 : 4);
    require_memory(fmt::format("{} elements need", elements), static_cast<double>(elements * each),
                   machine.device(), machine.free_bytes());
  }

  void sweep(const Job& job, Machine& machine, const Gradients& gradients, std::int64_t elements,
             std::vector<Measurement>& rows) const {
    job.note(fmt::format("measuring {} elements of {} data", elements, gradients.name()));
    if (with_native()) measure_native(machine, gradients, Layout::flat(elements), budgets(), rows);
    if (with_nd4j(elements)) measure_nd4j(machine, gradients, elements, rows);
  }

  void compare_buckets(const Job& job, Machine& machine, const Gradients& gradients,
                       std::vector<Measurement>& rows) const {
    const Layout gpt2 = Layout::gpt2();
    check_size(job, machine, gpt2.elements);
    job.note(fmt::format("measuring GPT-2's tensors in {} buckets, and as one", gpt2.buckets.size()));
    for (const Layout& layout : {gpt2, Layout::flat(gpt2.elements)}) {
      measure_native(machine, gradients, layout, {{bits_.value_or(1)}}, rows);
    }
  }

  std::optional<std::int64_t> elements_;
  std::string input_;
  ArrayReadOptions read_options_;
  std::string codec_ = "all";
  std::optional<double> bits_;
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_codec_command() { return std::make_unique<bench::BenchCodec>(); }

}  // namespace gradwire::cli
