#include "encode/encoder_storage.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "encode/message_coder.hpp"
#include "memory/records.hpp"

namespace gradwire::native {
namespace {

double share(Counter part, Counter whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

/// The order is part of the checkpoint format. A rule is left out, since each step makes its own.
template <class Visit>
void for_each_stored_field(SegmentHistory& history, Visit visit) {
  const auto all = [&](auto&... fields) { (visit(fields), ...); };
  Measurements& measured = history.measured;
  all(history.steps, history.skipped_steps, history.predicted_words, history.sampled_gradients,
      history.largest_residual_before);
  all(measured.wanted_words, measured.largest_gradient_bits, measured.largest_residual_bits,
      measured.first_deferred_tile);
  for (Estimates* estimates : {&history.estimates, &history.estimates_before}) {
    all(estimates->calibration, estimates->peak, estimates->sparse, estimates->recent_octave,
        estimates->stale_steps, estimates->strikes, estimates->last_strike_step, estimates->next_clip);
  }
}

}  // namespace

EncoderStorage::EncoderStorage(Device device, std::span<const TensorSpec> tensors, int histories,
                               const CodecOptions& options, std::int64_t scratch_elements)
    : device_(device),
      tracks_dropped_(options.track_dropped),
      starts_(residual_starts(tensors)),
      all_elements_(starts_.back() + scratch_elements),
      dropped_(Buffer::zeros(device, DType::float32, tracks_dropped_ ? all_elements_ : 0)),
      histories_(place_records(std::vector<SegmentHistory>(histories), device)),
      totals_(place_records(std::vector<Totals>(1), device)),
      faults_(Buffer::on_host(device, DType::uint8, sizeof(Faults))),
      squares_(device, DType::float64, 1),
      memory_{.histories = records_in<SegmentHistory>(histories_),
              .dropped = tracks_dropped_ ? dropped_.view().as<float>() : nullptr,
              .totals = records_in<Totals>(totals_),
              .faults = new (faults_.view().data) Faults,
              .resets = &resets_,
              .method = {.guard = options.guard && !options.step_size,
                         .toward_zero = options.rounding == Rounding::toward_zero,
                         .decay = static_cast<float>(options.decay),
                         .fixed_step_size = static_cast<float>(options.step_size.value_or(0))}} {
  for (const TensorSpec& tensor : tensors) lengths_.push_back(tensor.elements);
}

void EncoderStorage::make_residuals() {
  residuals_ = Buffer::zeros(device_, DType::float32, all_elements_);
  memory_.residuals = residuals_.view().as<float>();
}

View EncoderStorage::dropped(std::size_t tensor) const {
  if (!tracks_dropped_) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
  return part_of(dropped_, tensor);
}

View EncoderStorage::part_of(const Buffer& all, std::size_t tensor) const {
  if (tensor >= lengths_.size()) {
    fail(ErrorCode::invalid_argument, "there is no tensor ", tensor, " among ", lengths_.size());
  }
  return all.view().slice(starts_[tensor], lengths_[tensor]);
}

std::vector<Word> EncoderStorage::stored_histories(Stream stream) const {
  std::vector<Word> words;
  for (SegmentHistory history : fetch_records<SegmentHistory>(histories_, stream)) {
    for_each_stored_field(history, [&]<class T>(const T& field) {
      if constexpr (std::is_same_v<T, float>) {
        words.push_back(bits_of(field));
      } else {
        words.push_back(static_cast<Word>(field));
      }
    });
  }
  return words;
}

std::vector<SegmentHistory> EncoderStorage::parse_histories(std::span<const Word> words,
                                                            std::span<const int> tiles) {
  std::vector<SegmentHistory> histories(tiles.size());
  auto word = words.begin();
  for (std::size_t index = 0; index < histories.size(); ++index) {
    SegmentHistory& history = histories[index];
    for_each_stored_field(history, [&]<class T>(T& field) {
      if constexpr (std::is_same_v<T, float>) {
        field = float_of(*word++);
      } else {
        field = static_cast<T>(*word++);
      }
    });
    if (history.steps == 0) history = {};
    // The one field that the encoders use as an index.
    if (const int tile = history.measured.first_deferred_tile; tile < 0 || tile >= tiles[index]) {
      fail(ErrorCode::bad_message, "the checkpoint's history starts a segment of ", tiles[index],
           " tiles at tile ", tile);
    }
  }
  return histories;
}

void EncoderStorage::reset_histories(int count) {
  histories_ = place_records(std::vector<SegmentHistory>(count), device_);
  memory_.histories = records_in<SegmentHistory>(histories_);
}

void EncoderStorage::restore_histories(const std::vector<SegmentHistory>& histories, Stream stream) {
  store_records(histories, histories_, stream);
  note_reset();
}

std::int64_t EncoderStorage::steps(Stream stream) const {
  return static_cast<std::int64_t>(fetch_records<Totals>(totals_, stream).front().steps);
}

double EncoderStorage::norm_of(ConstView residuals, Stream stream) const {
  if (residuals.device.is_cuda()) {
    zero(squares_.view(), stream);
    add_squares_on_gpu(residuals, squares_.view().as<double>(), stream);
    return std::sqrt(fetch_records<double>(squares_, stream).front());
  }
  const auto* values = static_cast<const float*>(residuals.data);
  return std::sqrt(std::transform_reduce(values, values + residuals.size, 0.0, std::plus{},
                                         [](double value) { return value * value; }));
}

CodecStats EncoderStorage::stats(Stream stream) const {
  const ConstView residuals = residuals_.view().slice(0, has_residuals() ? padded_elements() : 0);
  const Totals totals = fetch_records<Totals>(totals_, stream).front();
  return {.steps = static_cast<std::int64_t>(totals.steps),
          .skipped_steps = static_cast<std::int64_t>(totals.skipped_steps),
          .deferred_tiles = static_cast<std::int64_t>(totals.deferred_tiles),
          .guard_clips = static_cast<std::int64_t>(totals.guard_clips),
          .density = share(totals.entries, totals.offered_elements),
          .slot_fill = share(totals.used_words, totals.offered_words),
          .dropped_norm = std::sqrt(totals.dropped_squares),
          .residual_norm = norm_of(residuals, stream)};
}

}  // namespace gradwire::native
