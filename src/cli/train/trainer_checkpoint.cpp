// The Trainer's calls that take its state to the host and back.

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>

#include "cli/train/trainer.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::train {
namespace {

void require_same_settings(const std::vector<NamedSetting>& saved, const std::vector<NamedSetting>& given) {
  for (const NamedSetting& setting : given) {
    const auto found = std::ranges::find(saved, setting.name, &NamedSetting::name);
    const std::string value = found == saved.end() ? "nothing" : found->value;
    if (value != setting.value) {
      throw Error(ErrorCode::mismatch,
                  fmt::format("{} was {}, and is now {}", setting.name, value, setting.value));
    }
  }
}

}  // namespace

void Trainer::save(const std::filesystem::path& directory) {
  const State state{.settings = settings_.named,
                    .epochs = settings_.epochs,
                    .steps = steps(),
                    .random = random_.state(),
                    .order = training_.host_order,
                    .weights = download(model_.parameters()),
                    .moments = download(optimizer_.moments()),
                    .seconds = seconds_,
                    .totals = sharer_stats()};
  sharer_.save(directory, serialize(state), stream_.get());
}

std::optional<Origin> Trainer::load(const std::filesystem::path& directory) {
  const std::optional<Resumed> resumed = sharer_.load(directory, stream_.get());
  if (!resumed) return std::nullopt;
  try {
    const State state = parse_state(resumed->attachment);
    restore(state);
    return Origin{
        .ranks = resumed->ranks, .exact = resumed->exact, .steps = state.steps, .epochs = state.epochs};
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("cannot resume from '{}': {}", directory.string(), error.what()));
  }
}

std::int64_t Trainer::checkpoint_bytes() const {
  const std::size_t residual = model_.parameters().bytes();
  return static_cast<std::int64_t>(residual + model_.parameters().bytes() + optimizer_.moments().bytes() +
                                   training_.order.view().bytes());
}

std::string Trainer::weights_digest() {
  const std::vector<float> weights = download(model_.parameters());
  return fmt::format("{:08x}",
                     crc32_z(0, reinterpret_cast<const Bytef*>(weights.data()), view_of(weights).bytes()));
}

std::vector<float> Trainer::download(ConstView source) {
  // A copy to ordinary memory would wait for the stream with no deadline.
  sharer_.synchronize(stream_.get());
  std::vector<float> values(source.size);
  copy(source, view_of(values), stream_.get());
  sharer_.synchronize(stream_.get());
  return values;
}

void Trainer::restore(const State& state) {
  require_same_settings(state.settings, settings_.named);
  if (state.order.size() != training_.host_order.size() || std::ssize(state.weights) != parameters() ||
      std::ssize(state.moments) != optimizer_.moments().size) {
    throw Error(ErrorCode::mismatch, "its model, optimizer or training set has another size");
  }
  if (state.steps > total_steps()) {
    throw Error(ErrorCode::mismatch, fmt::format("it is at step {}, and --epochs {} ends at step {}",
                                                 state.steps, settings_.epochs, total_steps()));
  }
  optimizer_.set_steps(state.steps);
  random_ = Random(state.random);
  training_.host_order = state.order;
  seconds_ = state.seconds;
  earlier_ = state.totals;
  copy(view_of(state.order), training_.order.view(), stream_.get());
  copy(view_of(state.weights), model_.parameters(), stream_.get());
  copy(view_of(state.moments), optimizer_.moments(), stream_.get());
  sharer_.synchronize(stream_.get());
}

}  // namespace gradwire::cli::train
