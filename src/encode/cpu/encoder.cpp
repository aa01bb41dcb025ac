#include "encode/cpu/encoder.hpp"

#include <numeric>
#include <thread>

#include "encode/cpu/workers.hpp"

namespace gradwire::native {
namespace {

void enter(Histogram& histogram, Word bits) {
  if (bits == 0) return;
  ++histogram.counts[bits >> Histogram::bin_shift];
  histogram.largest_bits = std::max(histogram.largest_bits, bits);
}

void make_cumulative(Histogram& histogram) {
  std::partial_sum(std::rbegin(histogram.counts), std::rend(histogram.counts), std::rbegin(histogram.counts));
}

template <class T>
void take_sample(const T* gradient, const float* residual, const Segment& segment,
                 const SegmentHistory& history, float decay, float inverse_scale, Sample& sample) {
  constexpr int prefetch_distance = 16;
  sample = {};
  const SampledGroups groups(segment, history.steps);
  for (int index = 0; index < groups.count; ++index) {
    const int ahead = groups.element(std::min(index + prefetch_distance, groups.count - 1));
    __builtin_prefetch(gradient + ahead);
    __builtin_prefetch(residual + ahead);
    const int first = groups.element(index);
    for (int element = first; element < std::min(first + group_elements, segment.elements); ++element) {
      const float owed = carried(residual[element], decay, history.rule.clip);
      const float value = widen(gradient[element]) * inverse_scale;
      ++sample.elements;
      if (magnitude_bits(owed + value) >= overflow_bits) continue;
      enter(sample.sums, magnitude_bits(owed + value));
      enter(sample.gradients, magnitude_bits(value));
    }
  }
  make_cumulative(sample.sums);
  make_cumulative(sample.gradients);
}

template <class T>
Word largest_finite_bits(const T* gradient, int elements, float inverse_scale) {
  Word largest = 0;
  for (int element = 0; element < elements; ++element) {
    const Word bits = magnitude_bits(widen(gradient[element]) * inverse_scale);
    largest = std::max(largest, bits < overflow_bits ? bits : 0);
  }
  return largest;
}

/// The same tile, with its gradient in `work` and without the loss scale.
TileSource unscaled(const TileSource& source, float inverse_scale, TileWork& work) {
  with_gradient_type(source.dtype, [&]<class T>(T /*type*/) {
    const auto* values = static_cast<const T*>(source.gradient);
    std::transform(values, values + source.elements, work.unscaled.begin(),
                   [=](T value) { return widen(value) * inverse_scale; });
  });
  return {work.unscaled.data(), DType::float32, source.residual, source.elements};
}

/// Returns the sum of the squares of what it took away. `dropped` may be null.
double carry_over(const TileSource& source, float decay, float clip, float* dropped) {
  double squares = 0;
  for (int element = 0; element < source.elements; ++element) {
    const float kept = carried(source.residual[element], decay, clip);
    const float lost = source.residual[element] - kept;
    source.residual[element] = kept;
    squares += static_cast<double>(lost) * lost;
    if (dropped != nullptr) dropped[element] += lost;
  }
  return squares;
}

}  // namespace

CpuEncoder::CpuEncoder(const Layout& layout, const CodecMemory& memory, const TileKernels& kernels,
                       int workers)
    : layout_(layout), memory_(memory), kernels_(kernels), scratch_(workers) {}

void CpuEncoder::rule(int index, Sample& sample) {
  const Segment& segment = memory_.segments[index];
  if (segment.raw()) return;
  SegmentHistory& history = memory_.histories[segment.history];
  const float inverse_scale = read(memory_.loss_scale).inverse;
  const ConstView& gradient = gradients_[segment.tensor];
  with_gradient_type(gradient.dtype, [&]<class T>(T /*type*/) {
    const T* values = static_cast<const T*>(gradient.data) + segment.start;
    if (history.steps == 0) {
      history.measured.largest_residual_bits = largest_finite_bits(values, segment.elements, inverse_scale);
    }
    begin_step(history, static_cast<Word>(memory_.totals->skipped_steps));
    take_sample(values, memory_.residuals + segment.residual, segment, history, memory_.method.decay,
                inverse_scale, sample);
  });
  choose_rule(history, sample, segment, inverse_scale, memory_.method, [](auto test) {
    int candidate = 31;
    while (candidate >= 0 && !test(candidate)) --candidate;
    return candidate;
  });
  Word* slot = message_ + segment.slot;
  std::fill_n(slot, segment.payload_at(), 0);
  slot[Segment::step_size_at] = bits_of(history.rule.step_size);
  slot[Segment::first_tile_at] = history.rule.first_tile;
}

CpuEncoder::Rounded CpuEncoder::locate(int turn) const {
  const int index = memory_.segment_of_tile[turn];
  const Segment& segment = memory_.segments[index];
  const int tile =
      segment.tile_in_turn(memory_.histories[segment.history].rule.first_tile, turn - segment.tiles_before);
  const std::int64_t first = std::int64_t{tile} * tile_elements;
  const ConstView gradient =
      gradients_[segment.tensor].slice(segment.start + first, segment.elements_in(tile));
  return {index,
          tile,
          {gradient.data, gradient.dtype, memory_.residuals + segment.residual + first,
           segment.elements_in(tile)}};
}

void CpuEncoder::round(int turn, const TileSource& next, Rounded& rounded, TileWork& work) const {
  const Segment& segment = memory_.segments[rounded.segment];
  const RoundingRule& rule = memory_.histories[segment.history].rule;
  if (rule.clip > 0 || memory_.method.decay < 1) {
    const std::ptrdiff_t first = rounded.source.residual - memory_.residuals;
    rounded.dropped_squares = carry_over(rounded.source, memory_.method.decay, rule.clip,
                                         memory_.dropped != nullptr ? memory_.dropped + first : nullptr);
  }
  const LossScale* scale = memory_.loss_scale;
  kernels_.add(scale != nullptr ? unscaled(rounded.source, scale->inverse, work) : rounded.source, work);
  if (segment.raw()) return;
  kernels_.round(rounded.source, next, rule, rule.level_limit, work);
  rounded.wanted_words = work.shape.words();
  if (turn == segment.tiles_before && rounded.wanted_words > segment.capacity) {
    kernels_.take_back(rounded.source, rule, work);
    kernels_.round(rounded.source, next, rule, level_limit_to_fit(work.shape, segment.capacity), work);
  }
}

void CpuEncoder::claim_room(int turn, Rounded& rounded, const TileWork& work) {
  finite_ = finite_ && work.finite;
  const Segment& segment = memory_.segments[rounded.segment];
  if (segment.raw()) return;
  SegmentHistory& history = memory_.histories[segment.history];
  Measurements& measured = history.measured;
  Totals& totals = *memory_.totals;
  if (turn == segment.tiles_before) {
    claimed_words_ = 0;
    totals.guard_clips += history.rule.clip_by_guard ? 1 : 0;
  }
  const int offset = claimed_words_;
  const int words = work.shape.words();
  claimed_words_ += words;
  const bool kept = claimed_words_ <= segment.capacity;
  if (kept) {
    rounded.offset = offset;
    totals.entries += work.shape.ones + work.shape.larger;
    totals.used_words += words;
  } else {
    if (offset <= segment.capacity) measured.first_deferred_tile = rounded.tile;
    totals.deferred_tiles += words > 0 ? 1 : 0;
  }
  totals.dropped_squares += rounded.dropped_squares;
  measured.wanted_words += rounded.wanted_words;
  measured.largest_gradient_bits = std::max(measured.largest_gradient_bits, work.largest_gradient_bits);
  measured.largest_residual_bits =
      std::max(measured.largest_residual_bits, kept ? work.largest_residual_bits : work.largest_sum_bits);

  // The tile that ends the payload clears the rest of it.
  if (offset <= segment.capacity && (!kept || turn + 1 == segment.tiles_before + segment.tiles)) {
    Word* payload = message_ + segment.slot + segment.payload_at();
    std::fill(payload + (kept ? claimed_words_ : offset), payload + segment.capacity, 0);
  }
}

void CpuEncoder::place(const Rounded& rounded, TileWork& work) const {
  const Segment& segment = memory_.segments[rounded.segment];
  Word* slot = message_ + segment.slot;
  if (segment.raw()) {
    std::memcpy(slot, work.sums.data(), segment.elements * sizeof(float));
    std::fill_n(rounded.source.residual, segment.elements, 0.0F);
  } else if (rounded.offset < 0) {
    kernels_.take_back(rounded.source, memory_.histories[segment.history].rule, work);
  } else {
    list_in_directory(segment, slot, rounded.tile, work.shape, rounded.offset);
    std::copy_n(work.words.begin(), work.shape.words(), slot + segment.payload_at() + rounded.offset);
  }
}

void CpuEncoder::encode_batch(int batch, Scratch& scratch) {
  const int first = batch * batch_tiles;
  const int count = std::min(batch_tiles, layout_.tiles - first);
  // The batch that this worker is likely to take next.
  const int after = std::min(first + (batch_tiles * static_cast<int>(scratch_.size())), layout_.tiles - 1);
  std::array<Rounded, batch_tiles + 1> tiles;
  for (int index = 0; index <= count; ++index) tiles[index] = locate(index < count ? first + index : after);
  for (int index = 0; index < count; ++index) {
    round(first + index, tiles[index + 1].source, tiles[index], scratch.tiles[index]);
  }

  // The batch before is being worked on, and is due in microseconds: sleeping would cost more.
  while (claimed_batches_ != batch) std::this_thread::yield();
  for (int index = 0; index < count; ++index) claim_room(first + index, tiles[index], scratch.tiles[index]);
  claimed_batches_ = batch + 1;

  for (int index = 0; index < count; ++index) place(tiles[index], scratch.tiles[index]);
}

void CpuEncoder::encode(std::span<const ConstView> gradients, Word* message) {
  gradients_ = gradients;
  message_ = message;
  claimed_batches_ = 0;
  finite_ = true;
  std::fill(message + layout_.message_words - trailer_words, message + layout_.message_words, 0);

  const auto workers = static_cast<int>(scratch_.size());
  for_each_item(workers, static_cast<int>(layout_.segments.size()),
                [&](int index, int worker) { rule(index, scratch_[worker].sample); });
  for_each_item(workers, (layout_.tiles + batch_tiles - 1) / batch_tiles,
                [&](int batch, int worker) { encode_batch(batch, scratch_[worker]); });

  const MessageHeader header = begin_message(memory_, finite_ ? 0 : not_finite_flag);
  std::memcpy(message, &header, sizeof header);
}

}  // namespace gradwire::native
