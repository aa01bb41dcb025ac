#include "cli/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "cli/connection.hpp"
#include "cli/float_input.hpp"
#include "cli/host.hpp"
#include "cli/paths.hpp"
#include "cli/replay/outcome.hpp"
#include "cli/sharing_report.hpp"
#include "gradwire/array_file.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/error.hpp"
#include "memory/file.hpp"

namespace gradwire::cli {
namespace replay {
namespace {

/// The report holds a row for each step.
constexpr std::int64_t max_steps = 1'000'000;
/// A gradient, a residual and its copy, and three float64 arrays for the errors.
constexpr double host_bytes_an_element = 36;
constexpr const char* tensor_name = "gradient";

ArrayReader open_gradients(const std::filesystem::path& path, const ArrayReadOptions& options) {
  ArrayReader reader = open_floats(path, options);
  const std::vector<std::int64_t>& shape = reader.shape();
  const auto refuse_shape = [&](std::string_view why) {
    refuse(fmt::format("'{}' has shape ({}{}), and {}", path.string(), fmt::join(shape, ", "),
                       shape.size() == 1 ? "," : "", why));
  };
  if (shape.size() < 2) refuse_shape("replay needs (steps, ...); save a stack of gradients");
  if (shape[0] > max_steps) refuse_shape(fmt::format("replay takes up to {} steps", max_steps));
  return reader;
}

/// One rank's exchange, fed from the host one step at a time.
class Replayer {
 public:
  /// `gradient` is on the connection's device.
  Replayer(Job& job, const Connection& connection, Buffer gradient, const std::vector<std::int64_t>& shape,
           const SharerOptions& options)
      : job_(job),
        device_(connection.transport->device()),
        stream_(device_),
        sharer_(connection.transport, {{tensor_name, gradient.size(), DType::float32, shape}}, options),
        host_(device_.is_cuda() ? Buffer(Device::cpu(), DType::float32, gradient.size())
                                : gradient.slice(0, gradient.size())),
        gradient_(std::move(gradient)),
        true_mean_(static_cast<std::size_t>(host_.size())),
        sum_of_means_(true_mean_.size()),
        sum_of_errors_(true_mean_.size()) {}

  /// Collective.
  Step step(ArrayReader& input, std::int64_t index, ArrayWriter& output) {
    input.read(index * host_.size(), host_.view(), nullptr);
    input.read(index * host_.size(), view_of(true_mean_), nullptr);
    job_.sum(true_mean_);
    for (double& value : true_mean_) value /= job_.ranks();

    if (device_.is_cuda()) copy(host_.view(), gradient_.view(), stream_.get());
    exchange();
    if (device_.is_cuda()) download(gradient_.view());
    output.append(host_.view(), nullptr);

    const std::int64_t sent_before = stats_.bytes_sent;
    stats_ = sharer_.stats(stream_.get());
    Step step = measure();
    step.bytes_sent = stats_.bytes_sent - sent_before;
    return step;
  }

  /// Collective.
  Resumed load(const std::filesystem::path& directory) {
    refuse_url(directory);
    std::error_code ignored;
    std::optional<Resumed> resumed;
    // A load would make a folder that is missing, in order to lock it.
    if (job_.any(std::filesystem::exists(directory, ignored)))
      resumed = sharer_.load(directory, stream_.get());
    if (!resumed)
      throw Error(ErrorCode::io, fmt::format("--load '{}' holds no checkpoint", directory.string()));
    if (!resumed->exact) job_.note(averaged_residuals_note(resumed->ranks));
    return *std::move(resumed);
  }

  /// Collective.
  void save(const std::filesystem::path& directory) { sharer_.save(directory, {}, stream_.get()); }

  [[nodiscard]] const Route& route() const { return sharer_.route(); }

  void write_residual(ArrayWriter& output) {
    download(sharer_.residual(tensor_name));
    output.append(host_.view(), nullptr);
  }

  /// Collective.
  void add_totals(Outcome& outcome) {
    stats_ = sharer_.stats(stream_.get());
    const CodecStats& codec = stats_.codec;
    std::array sums{static_cast<double>(codec.guard_clips), codec.dropped_norm * codec.dropped_norm,
                    codec.residual_norm * codec.residual_norm};
    job_.sum(sums);
    outcome.route = route();
    outcome.budget = sharer_.budget();
    job_.note(choice_note(outcome.budget));
    outcome.bytes_sent = stats_.bytes_sent;
    outcome.in_node_bytes = stats_.in_node_bytes;
    outcome.dense_bytes = stats_.dense_bytes;
    outcome.guard_clips = static_cast<std::int64_t>(sums[0]);
    outcome.dropped_norm = std::sqrt(sums[1]);
    outcome.residual_norm = std::sqrt(sums[2]);
    if (route().shaped) outcome.health = sharer_.health(stream_.get()).total;
  }

 private:
  void exchange() {
    const auto guard = job_.guard_step();
    sharer_.average(std::array{gradient_.view()}, stream_.get());
    sharer_.synchronize(stream_.get());
  }

  /// Compares the result in host_ with the true mean.
  Step measure() {
    const float* result = host_.view().as<float>();
    Step step;
    for (std::size_t i = 0; i < true_mean_.size(); ++i)
      step.result.add(result[i] - true_mean_[i], true_mean_[i]);
    if (!step.result.finite()) return {step.result, step.result};
    for (std::size_t i = 0; i < true_mean_.size(); ++i) {
      sum_of_errors_[i] += result[i] - true_mean_[i];
      sum_of_means_[i] += true_mean_[i];
      step.running_sum.add(sum_of_errors_[i], sum_of_means_[i]);
    }
    return step;
  }

  void download(ConstView source) {
    copy(source, host_.view(), stream_.get());
    synchronize(device_, stream_.get());
  }

  Job& job_;
  Device device_;
  OwnedStream stream_;
  Sharer sharer_;
  Buffer host_;
  Buffer gradient_;  ///< On the device. On the CPU it is host_.
  std::vector<double> true_mean_;
  std::vector<double> sum_of_means_;  ///< Over the finite steps, as is sum_of_errors_.
  std::vector<double> sum_of_errors_;
  SharerStats stats_;
};

class Replay final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"replay", "Feed recorded gradients through the real exchange, and report error and bytes",
            "mpirun -np 2 gradwire replay 'grads{rank}.npy' --out 'mean{rank}.npy' --bits 0.5\n"
            "mpirun -np 2 gradwire replay 'more{rank}.npy' --out 'mean{rank}.npy' --load state --save state"};
  }

  void declare(Flags& flags) override {
    flags.required_text("INPUT", "FILE", input_.pattern,
                        "A .npy or ND4J array of shape (steps, ...); {rank} is the rank");
    declare_read_options(flags, read_options_);
    flags.required_text(out_.flag, "FILE", out_.pattern, "Each step's result: float32, in the input's shape");
    flags.text(residual_.flag, "FILE", residual_.pattern,
               "The rank's residual at the end: float32, in the shape of a step");
    flags.text("--load", "DIR", load_, "Begin with the residuals of this checkpoint");
    flags.text("--save", "DIR", save_, "Write a checkpoint at the end");
    flags.sharer_options(options_);
    flags.on_or_off("rollback", options_.rollback,
                    "A step that is not finite leaves the residuals as they were",
                    "Such a step loses what its messages carried");
    placement_.declare(flags);
  }

  void run(Job& job, Report& report) override {
    const bool keep_residual = !residual_.pattern.empty();
    const std::array outputs{out_, residual_};
    require_separate_outputs(job, input_, std::span(outputs).first(keep_residual ? 2 : 1));
    ArrayReader input = open_gradients(input_.of(job.rank()), read_options_);
    const std::int64_t steps = input.shape()[0];
    const std::vector shape(input.shape().begin() + 1, input.shape().end());
    const std::int64_t elements = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
    job.require_same("the input's shape", fmt::format("({})", fmt::join(input.shape(), ", ")));

    ArrayWriter out(out_.of(job.rank()), input.shape(), DType::float32, ArrayFormat::npy);
    std::optional<ArrayWriter> residual;
    if (keep_residual) {
      residual.emplace(residual_.of(job.rank()), shape, DType::float32, ArrayFormat::npy);
    }
    if (!save_.empty()) require_writable_directory(save_, elements * std::int64_t{sizeof(float)});
    job.require_same("--load", load_.empty() ? "" : "a directory");
    job.require_same("--save", save_.empty() ? "" : "a directory");

    const Connection connection = connect(job, placement_);
    if (job.ranks() > 1 && !input_.varies())
      job.note("the input has no {rank} in it, so all ranks read one file");
    Buffer gradient(connection.transport->device(), DType::float32, elements);
    require_host_memory(elements, host_bytes_an_element * static_cast<double>(job.host_ranks().size()));
    job.meet();
    const auto replayer =
        std::make_shared<Replayer>(job, connection, std::move(gradient), shape, connection.place(options_));
    job.keep(replayer);
    Outcome outcome{.elements = elements};
    job.note(replayer->route().notice);
    if (!load_.empty()) outcome.resumed = replayer->load(load_);
    for (std::int64_t step = 0; step < steps; ++step)
      outcome.steps.push_back(replayer->step(input, step, out));
    if (residual) replayer->write_residual(*residual);
    replayer->add_totals(outcome);

    // add_totals has shown that every rank wrote all its data.
    out.commit();
    if (residual) residual->commit();
    // The checkpoint comes last, so that a run that failed can be repeated from the old one.
    job.meet();
    if (!save_.empty()) replayer->save(save_);
    if (job.rank() == 0) fill_report(outcome, connection, options_, report);
  }

 private:
  RankPath input_{"INPUT"};
  RankPath out_{"--out"};
  RankPath residual_{"--residual"};
  ArrayReadOptions read_options_;
  std::string load_;
  std::string save_;
  SharerOptions options_;
  Placement placement_;
};

}  // namespace
}  // namespace replay

std::unique_ptr<Command> make_replay_command() { return std::make_unique<replay::Replay>(); }

}  // namespace gradwire::cli
