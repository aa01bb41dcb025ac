#include "encode/encoder_state.hpp"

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

/// The order is part of the checkpoint format. A plan is left out, since each step makes its own.
template <class Visit>
void for_each_stored_field(SegmentState& state, Visit visit) {
  const auto all = [&](auto&... fields) { (visit(fields), ...); };
  Outcome& outcome = state.outcome;
  all(state.steps, state.skipped_steps, state.predicted_words, state.sampled_gradients,
      state.largest_residual_before);
  all(outcome.wanted_words, outcome.largest_gradient_bits, outcome.largest_residual_bits,
      outcome.first_deferred_tile);
  for (History* history : {&state.history, &state.history_before}) {
    all(history->calibration, history->peak, history->sparse, history->recent_octave, history->stale_steps,
        history->strikes, history->last_strike_step, history->next_clip);
  }
}

}  // namespace

EncoderState::EncoderState(Device device, std::span<const TensorSpec> tensors, int states,
                           const CodecOptions& options)
    : device_(device),
      tracks_dropped_(options.track_dropped),
      starts_(residual_starts(tensors)),
      dropped_(Buffer::zeros(device, DType::float32, tracks_dropped_ ? starts_.back() : 0)),
      states_(place_records(std::vector<SegmentState>(states), device)),
      totals_(place_records(std::vector<Totals>(1), device)),
      faults_(Buffer::on_host(device, DType::uint8, sizeof(Faults))),
      squares_(device, DType::float64, 1),
      memory_{.states = records_in<SegmentState>(states_),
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

void EncoderState::make_residuals() {
  residuals_ = Buffer::zeros(device_, DType::float32, starts_.back());
  memory_.residuals = residuals_.view().as<float>();
}

View EncoderState::dropped(std::size_t tensor) const {
  if (!tracks_dropped_) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
  return part_of(dropped_, tensor);
}

View EncoderState::part_of(const Buffer& all, std::size_t tensor) const {
  if (tensor >= lengths_.size()) {
    fail(ErrorCode::invalid_argument, "there is no tensor ", tensor, " among ", lengths_.size());
  }
  return all.view().slice(starts_[tensor], lengths_[tensor]);
}

std::vector<Word> EncoderState::stored_states(Stream stream) const {
  std::vector<Word> words;
  for (SegmentState state : fetch_records<SegmentState>(states_, stream)) {
    for_each_stored_field(state, [&]<class T>(const T& field) {
      if constexpr (std::is_same_v<T, float>) {
        words.push_back(bits_of(field));
      } else {
        words.push_back(static_cast<Word>(field));
      }
    });
  }
  return words;
}

std::vector<SegmentState> EncoderState::parse_states(std::span<const Word> words,
                                                     std::span<const int> tiles) {
  std::vector<SegmentState> states(tiles.size());
  auto word = words.begin();
  for (std::size_t index = 0; index < states.size(); ++index) {
    SegmentState& state = states[index];
    for_each_stored_field(state, [&]<class T>(T& field) {
      if constexpr (std::is_same_v<T, float>) {
        field = float_of(*word++);
      } else {
        field = static_cast<T>(*word++);
      }
    });
    if (state.steps == 0) state = {};
    state.history_before.next_clip = 0;  // The spare word.
    // The one field that the encoders use as an index.
    if (const int tile = state.outcome.first_deferred_tile; tile < 0 || tile >= tiles[index]) {
      fail(ErrorCode::bad_message, "the checkpoint's history starts a segment of ", tiles[index],
           " tiles at tile ", tile);
    }
  }
  return states;
}

void EncoderState::reset_states(int count) {
  states_ = place_records(std::vector<SegmentState>(count), device_);
  memory_.states = records_in<SegmentState>(states_);
}

void EncoderState::restore_states(const std::vector<SegmentState>& states, Stream stream) {
  store_records(states, states_, stream);
  note_reset();
}

std::int64_t EncoderState::steps(Stream stream) const {
  return static_cast<std::int64_t>(fetch_records<Totals>(totals_, stream).front().steps);
}

CodecStats EncoderState::stats(Stream stream) const {
  const ConstView residuals = residuals_.view();
  double squares = 0;
  if (residuals.device.is_cuda()) {
    zero(squares_.view(), stream);
    add_squares_on_gpu(residuals, squares_.view().as<double>(), stream);
    squares = fetch_records<double>(squares_, stream).front();
  } else {
    squares = std::transform_reduce(memory_.residuals, memory_.residuals + residuals.size, 0.0, std::plus{},
                                    [](double value) { return value * value; });
  }
  const Totals totals = fetch_records<Totals>(totals_, stream).front();
  return {.steps = static_cast<std::int64_t>(totals.steps),
          .skipped_steps = static_cast<std::int64_t>(totals.skipped_steps),
          .deferred_tiles = static_cast<std::int64_t>(totals.deferred_tiles),
          .guard_clips = static_cast<std::int64_t>(totals.guard_clips),
          .density = share(totals.entries, totals.offered_elements),
          .slot_fill = share(totals.used_words, totals.offered_words),
          .dropped_norm = std::sqrt(totals.dropped_squares),
          .residual_norm = std::sqrt(squares)};
}

}  // namespace gradwire::native
