#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "cli/bench/exchange_rows.hpp"
#include "cli/command.hpp"
#include "cli/host.hpp"
#include "cli/sharing_report.hpp"

namespace gradwire::cli::bench {
namespace {

constexpr std::int64_t most_elements = std::int64_t{1} << 40;
constexpr std::array exchanges{Exchange::automatic, Exchange::gather, Exchange::sharded,
                               Exchange::two_level, Exchange::dense,  Exchange::reduce_scatter};

class BenchExchange final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench exchange", "Time the exchanges beside the library's all-reduce, and verify each",
            "mpirun -np 4 gradwire bench exchange\n"
            "mpirun -np 4 gradwire bench exchange --elements 124M --exchange sharded --bits 0.5 --json"};
  }

  void declare(Flags& flags) override {
    std::vector<std::string> names{"all"};
    for (const Exchange exchange : exchanges) names.emplace_back(name_of(exchange));
    flags.integer("--elements", elements_, 1, most_elements,
                  "Only this size, such as 124M, 1e8 or 2^24 [default: 2^15 to 2^24, and 2^27 on a GPU]");
    flags.choice(
        "--exchange", exchange_, names,
        "all is gather, sharded, dense, and two-level where it applies; or auto, if --bits is no number");
    flags.bits(bits_);
    flags.integer("--calls", calls_, 1, 1'000'000,
                  "Timed calls of each row [default: 3 to 21, by their length]");
    flags.toggle("--no-baseline", baseline_, "Leave out MPI_Allreduce or ncclAllReduce");
    placement_.declare(flags);
  }

  void run(Job& job, Report& report) override {
    job.require_same("--elements", elements_ ? std::to_string(*elements_) : "");
    job.require_same("--exchange", exchange_);
    job.require_same("--bits", fmt::format("{}", bits_));
    job.require_same("--calls", calls_ ? std::to_string(*calls_) : "");
    job.require_same("--no-baseline", baseline_ ? "" : "--no-baseline");
    const Connection connection = connect(job, placement_);
    Transport& transport = *connection.transport;
    const Device device = transport.device();
    if (job.ranks() == 1) job.note("one rank sends nothing; start several with mpirun");

    const auto machine = device.is_cuda() ? make_cuda_machine(device) : make_cpu_machine(connection.threads);
    const std::vector<std::int64_t> lengths = sizes(device);
    check_size(job, connection, *machine, lengths.back());
    const std::vector<Exchange> wanted = chosen(job, connection);
    const Gradients gradients = Gradients::heavy_tailed(*machine);

    std::vector<ExchangeRow> rows;
    for (const std::int64_t elements : lengths) {
      job.note(fmt::format("measuring {} elements", elements));
      const auto measure = [&](const std::unique_ptr<Contender>& contender) {
        rows.push_back(measure_exchange(job, *machine, gradients, *contender, elements, calls_));
      };
      for (const Exchange exchange : wanted) {
        measure(make_sharer(connection.transport, elements, connection.place({bits_, exchange})));
        job.note(choice_note(rows.back().budget));
      }
      if (!baseline_) continue;
      measure(make_all_reduce(transport, elements, DType::float32));
      if (transport.name() == "nccl") measure(make_all_reduce(transport, elements, DType::bfloat16));
    }
    if (const std::optional<Route>& route = rows.front().route; route && !route->notice.empty()) {
      job.note(route->notice);
    }
    report_rows(connection, *machine, rows, report);
  }

 private:
  [[nodiscard]] bool has_number_of_bits() const { return bits_ != auto_bits && bits_ != dense_bits; }

  [[nodiscard]] std::vector<std::int64_t> sizes(Device device) const {
    if (elements_) return {*elements_};
    std::vector<std::int64_t> sweep{1 << 15, 1 << 18, 1 << 21, 1 << 24};
    if (device.is_cuda()) sweep.push_back(1 << 27);
    return sweep;
  }

  /// Collective.
  [[nodiscard]] std::vector<Exchange> chosen(Job& job, const Connection& connection) const {
    for (const Exchange exchange : exchanges) {
      if (name_of(exchange) == exchange_) return {exchange};
    }
    if (!has_number_of_bits()) return {Exchange::automatic};
    const std::vector<std::string> places =
        job.gather(connection.node ? std::to_string(*connection.node) : connection.transport->host());
    std::vector<int> nodes(places.size());
    std::ranges::transform(places, nodes.begin(), [&](const std::string& place) {
      return static_cast<int>(std::ranges::find(places, place) - places.begin());
    });
    const std::array<TensorSpec, 1> any{{{"any", 1 << 20}}};
    if (plan_route(any, nodes, {.exchange = Exchange::two_level}).exchange == Exchange::two_level) {
      return {Exchange::gather, Exchange::sharded, Exchange::two_level, Exchange::dense};
    }
    return {Exchange::gather, Exchange::sharded, Exchange::dense};
  }

  /// Collective. A rank holds a gradient, a residual or a packed copy, scratch as large, and messages.
  void check_size(Job& job, const Connection& connection, const Machine& machine,
                  std::int64_t elements) const {
    const bool gathers = exchange_ == "all" || exchange_ == name_of(Exchange::gather);
    const double each = 12 + ((has_number_of_bits() ? bits_ : max_bits) / 4 * (gathers ? job.ranks() : 4));
    const bool alone = machine.device().is_cuda() && !connection.shared_gpu;
    const double sharers = alone ? 1 : static_cast<double>(job.host_ranks().size());
    require_memory(fmt::format("{} elements need", elements), each * sharers * static_cast<double>(elements),
                   machine.device(), machine.free_bytes());
    job.meet();
  }

  Placement placement_;
  std::optional<std::int64_t> elements_;
  std::string exchange_ = "all";
  double bits_ = 1;
  std::optional<std::int64_t> calls_;
  bool baseline_ = true;
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_exchange_command() { return std::make_unique<bench::BenchExchange>(); }

}  // namespace gradwire::cli
