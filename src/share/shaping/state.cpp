#include "share/shaping/state.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/divide.hpp"
#include "core/fail.hpp"
#include "memory/records.hpp"

namespace gradwire::shaping {
namespace {

using native::Word;

constexpr std::int64_t progress_words = sizeof(AxisProgress) / sizeof(Word);

double ratio_of_worst_rows(std::span<const RowHealth> rows) {
  std::vector<double> ratios;
  for (const RowHealth& row : rows) {
    if (row.gradient > 0) ratios.push_back(double{row.result} / row.gradient);
  }
  if (ratios.empty()) return 0;
  const auto worst = ratios.end() - 1 - (std::ssize(ratios) / 20);
  std::ranges::nth_element(ratios, worst);
  return *worst;
}

double steps_of(double residual_squares, double gradient_squares) {
  return gradient_squares > 0 ? std::sqrt(residual_squares / gradient_squares) : 0;
}

}  // namespace

std::vector<Word> State::Places::stored(std::span<const Word> padded) const {
  std::vector<Word> joined;
  for (const Shard& run : runs)
    std::ranges::copy(padded.subspan(run.first, run.elements), std::back_inserter(joined));
  return joined;
}

std::vector<Word> State::Places::padded(std::span<const Word> stored) const {
  std::vector<Word> spread(words);
  for (auto run = runs.begin(); !stored.empty(); stored = stored.subspan(run++->elements))
    std::ranges::copy(stored.first(run->elements), spread.begin() + run->first);
  return spread;
}

State::State(Device device, std::span<const TensorSpec> tensors) : tensors_(tensors) {
  std::vector<BlendChunk> chunks;
  std::int64_t all_words = 0;
  std::int64_t all_rows = 0;
  for (const TensorSpec& tensor : tensors) {
    Places places{Geometry(tensor), all_words, all_rows};
    const auto take = [&](std::int64_t words) {
      places.runs.push_back({places.words, words});
      return std::exchange(places.words, places.words + round_up(words, 4));
    };
    const auto& [rows, columns] = places.geometry.axes;
    for (const int axis : {row_axis, column_axis}) {
      const Axis& lines = places.geometry.axes[axis];
      places.progress[axis] = take(lines.scales > 0 ? progress_words : 0);
      places.scales[axis] = take(lines.scales);
      places.basis[axis] = take(lines.entries());
    }
    places.live = take(divide_up(divide_up(rows.lines, rows_per_byte) * columns.lines, sizeof(Word)));
    add_chunks(chunks, all_words, places.words, places_.size());
    all_words += round_up(places.words, 32);
    all_rows += rows.lines;
    places_.push_back(places);
  }
  words_ = Buffer::zeros(device, DType::int32, all_words);
  words_before_ = Buffer::zeros(device, DType::int32, all_words);
  chunks_ = place_records(chunks, device);
  health_ = place_records(std::vector<GradientHealth>(tensors.size()), device);
  row_health_ = place_records(std::vector<RowHealth>(all_rows), device);
}

Matrix State::matrix(std::size_t tensor) const {
  const Places& places = places_[tensor];
  const auto at = [&](std::int64_t word) -> void* {
    return records_in<Word>(words_) + places.first_word + word;
  };
  Matrix matrix{.dtype = tensors_[tensor].dtype,
                .elements = tensors_[tensor].elements,
                .live = places.geometry.is_matrix() ? static_cast<std::uint8_t*>(at(places.live)) : nullptr,
                .health = records_in<GradientHealth>(health_) + tensor,
                .row_health = records_in<RowHealth>(row_health_) + places.first_row};
  for (const int axis : {row_axis, column_axis}) {
    const Axis& sizes = places.geometry.axes[axis];
    Lines& lines = matrix.axes[axis];
    lines = {.count = sizes.lines, .directions = sizes.directions};
    if (sizes.scales == 0) continue;
    lines.progress = static_cast<AxisProgress*>(at(places.progress[axis]));
    lines.scales = static_cast<LogScale*>(at(places.scales[axis]));
    lines.basis = static_cast<float*>(at(places.basis[axis]));
  }
  return matrix;
}

BlendOp State::follow(const ResultUse* uses) const {
  return {.chunks = records_in<BlendChunk>(chunks_),
          .count = chunks_.size() / std::int64_t{sizeof(BlendChunk)},
          .uses = uses,
          .values = records_in<float>(words_),
          .before = records_in<float>(words_before_),
          .only_copies = true};
}

void State::check(std::size_t tensor, std::span<const Word> stored) const {
  if (stored.empty()) return;
  const Places& places = places_[tensor];
  const auto require = [&](bool holds, const char* what) {
    if (!holds)
      fail(ErrorCode::bad_message, "the checkpoint's shaping of \"", tensors_[tensor].name, "\" has ", what);
  };
  std::int64_t count = 0;
  for (const Shard& run : places.runs) count += run.elements;
  require(std::ssize(stored) == count, "another size than the tensor's shape needs");
  const std::vector<Word> padded = places.padded(stored);
  const std::span words(padded);
  for (const int axis : {row_axis, column_axis}) {
    const Axis& lines = places.geometry.axes[axis];
    if (lines.scales == 0) continue;
    std::array<Word, progress_words> counts{};
    std::ranges::copy(words.subspan(places.progress[axis], progress_words), counts.begin());
    const auto progress = std::bit_cast<AxisProgress>(counts);
    require(progress.lessons <= max_lessons && progress.burst_steps <= burst_memory, "a count out of range");
    for (const Word word : words.subspan(places.scales[axis], lines.scales)) {
      const auto log = static_cast<LogScale>(word);
      require(log >= min_log_scale && log <= max_log_scale, "a scale out of range");
    }
    for (const Word word : words.subspan(places.basis[axis], lines.entries())) {
      require(std::fabs(float_of(word)) <= 1, "a direction that is too long");
    }
  }
}

std::vector<std::vector<Word>> State::words(Stream stream) const {
  const std::vector<Word> all = fetch_records<Word>(words_, stream);
  std::vector<std::vector<Word>> by_tensor;
  by_tensor.reserve(places_.size());
  for (const Places& places : places_) {
    by_tensor.push_back(places.stored(std::span(all).subspan(places.first_word)));
  }
  return by_tensor;
}

void State::restore(const std::vector<std::span<const Word>>& words, Stream stream) {
  std::vector<Word> all(words_.size());
  for (std::size_t tensor = 0; tensor < places_.size(); ++tensor) {
    std::ranges::copy(places_[tensor].padded(words[tensor]), all.begin() + places_[tensor].first_word);
  }
  store_records(all, words_, stream);
}

std::vector<Word> State::all_words(Stream stream) const { return fetch_records<Word>(words_, stream); }

void State::restore_all(const std::vector<Word>& words, Stream stream) {
  store_records(words.empty() ? std::vector<Word>(words_.size()) : words, words_, stream);
}

Health State::health(std::span<const double> residual_norms, std::span<const double> tensor_bits,
                     Stream stream) const {
  const std::vector<GradientHealth> gradients = fetch_records<GradientHealth>(health_, stream);
  const std::vector<RowHealth> rows = fetch_records<RowHealth>(row_health_, stream);
  Health health;
  double all_last = 0;
  double all_recent = 0;
  double all_residual = 0;
  for (std::size_t tensor = 0; tensor < places_.size(); ++tensor) {
    if (tensor_bits[tensor] == dense_bits) {
      health.tensors.emplace_back();
      continue;
    }
    const GradientHealth& gradient = gradients[tensor];
    const Places& places = places_[tensor];
    const double recent = gradient.weight > 0 ? double{gradient.recent} / gradient.weight : 0;
    const double residual = residual_norms[tensor] * residual_norms[tensor];
    const double worst =
        ratio_of_worst_rows(std::span(rows).subspan(places.first_row, places.geometry.axes[row_axis].lines));
    health.tensors.push_back({std::sqrt(double{gradient.last}), worst, steps_of(residual, recent)});
    health.total.worst_rows = std::max(health.total.worst_rows, worst);
    all_last += gradient.last;
    all_recent += recent;
    all_residual += residual;
  }
  health.total.gradient_norm = std::sqrt(all_last);
  health.total.residual_steps = steps_of(all_residual, all_recent);
  return health;
}

}  // namespace gradwire::shaping
