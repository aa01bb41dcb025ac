#include <algorithm>
#include <array>
#include <limits>

#include "cli/bench/codec_rows.hpp"
#include "gradwire/nd4j.hpp"

namespace gradwire::cli::bench {
namespace {

using nd4j::Format;

constexpr std::int64_t elements_per_hit = 100;

bool inspect_words(ConstView message, std::int64_t elements, Contents& contents) {
  const nd4j::MessageInfo info = nd4j::inspect_message(message, elements);
  const auto all = static_cast<double>(elements);
  const auto sent = static_cast<double>(info.entries);
  const auto halves = static_cast<double>(info.half_steps);
  const double entropy = choice_bits(sent, all) + choice_bits(halves, sent) +
                         choice_bits(static_cast<double>(info.negative), sent - halves);
  contents = {static_cast<double>(32 * info.words) / all, entropy / all, sent / all};
  return true;
}

/// Every call starts from a new residual and a new gradient of the same kind, so one threshold keeps the
/// share of hits.
class Nd4jRows {
 public:
  Nd4jRows(Machine& machine, const Gradients& gradients, std::int64_t elements)
      : machine_(machine),
        gradients_(gradients),
        size_(elements),
        codec_(machine.device(), elements, {.threads = machine.threads()}),
        residual_(machine.device(), DType::float32, elements),
        gradient_(machine.device(), DType::float32, elements),
        sums_(machine.device(), DType::float32, elements),
        expected_(machine.device(), DType::float32, elements),
        room_(machine.device(), DType::int32,
              std::max(nd4j::max_message_words(Format::threshold, elements),
                       nd4j::max_message_words(Format::bitmap, elements))) {
    find_threshold();
  }

  Measurement encode(Format format) {
    return time_encode(
        name_of(format), format, [&] { encode_once(format); }, [&] { return codec_.counts(stream()).words; });
  }

  /// A baseline's entries get their header afterwards, for free.
  Measurement encode(Baseline& baseline) {
    const View entries = room_.view().slice(nd4j::header_words, size_);
    const auto finish = [&] {
      const std::int64_t listed = baseline.listed();
      const std::array header{static_cast<std::int32_t>(listed), static_cast<std::int32_t>(size_),
                              static_cast<std::int32_t>(bits_of(threshold_)), 0};
      copy(view_of(header), room_.view().slice(0, nd4j::header_words), stream());
      synchronize(machine_.device(), stream());
      return nd4j::header_words + listed;
    };
    return time_encode(
        baseline.name(), Format::threshold,
        [&] { baseline.encode(residual_.view(), gradient_.view(), threshold_, entries); }, finish);
  }

  /// These decoders add, so the target starts from known values, and must end with every rank's steps added.
  Measurement decode(Format format) {
    constexpr std::uint64_t target_number = 0;
    gradients_.write(target_number, expected_.view());
    std::vector<Buffer> messages;
    std::vector<ConstView> views;
    for (int rank = 0; rank < ranks; ++rank) {
      renew(true);
      machine_.apply(AddSteps{floats(expected_), floats(sums_), rule(format)}, size_);
      encode_once(format);
      const View message = room_.view().slice(0, codec_.counts(stream()).words);
      views.push_back(messages.emplace_back(Buffer::copy_of(message, machine_.device())).view());
    }

    Measurement row = start_row(name_of(format), "decode", ranks);
    const View target = sums_.view();
    row.floor_ms = fill_ms(machine_, target);
    row.ms = median_ms(
        machine_, size_, [&](bool) { gradients_.write(target_number, target); },
        [&] { codec_.decode(views, target, {.format = format}, stream()); });
    row.result_right = machine_.count(Differs<float>{floats(sums_), floats(expected_), 0, 0}, size_) == 0;
    row.contents = inspect(views[0]);
    return row;
  }

 private:
  static float* floats(const Buffer& buffer) { return buffer.view().as<float>(); }
  static std::string name_of(Format format) {
    return format == Format::bitmap ? "nd4j-bitmap" : "nd4j-threshold";
  }

  [[nodiscard]] Stream stream() const { return machine_.stream(); }
  [[nodiscard]] StepRule rule(Format format) const { return {threshold_, format == Format::bitmap}; }

  [[nodiscard]] Measurement start_row(std::string codec, const char* op, int messages) const {
    return {std::move(codec), op, gradients_.name(), "flat", DType::float32, size_, std::nullopt, messages};
  }

  /// The residual is small, so that recorded data keeps its character.
  void renew(bool with_sums) {
    gradients_.write(number_++, gradient_.view());
    gradients_.write(number_++, residual_.view(), 0x1p-4F);
    if (!with_sums) return;
    copy(residual_.view(), sums_.view(), stream());
    machine_.add(sums_.view(), gradient_.view());
  }

  /// The largest threshold, to 11 bits, that a hundredth of the elements reach, or else that any reaches.
  void find_threshold() {
    renew(true);
    const auto hits = [&](float size) { return machine_.count(Reaches{floats(sums_), size}, size_); };
    const float least = std::numeric_limits<float>::min();
    const std::int64_t wanted = std::max<std::int64_t>(1, std::min(size_ / elements_per_hit, hits(least)));
    std::uint32_t found = 0;
    for (std::uint32_t bit = 1U << 30; bit >= 1U << 12; bit >>= 1) {
      if ((found | bit) < infinity_bits && hits(float_of(found | bit)) >= wanted) found |= bit;
    }
    threshold_ = std::max(least, float_of(found));
  }

  void encode_once(Format format) {
    codec_.encode(residual_.view(), gradient_.view(), room_.view(),
                  {.format = format, .threshold = threshold_}, stream());
  }

  /// `finish` completes the last message, and returns its words. It and the residual must obey the format's
  /// rule exactly.
  Measurement time_encode(std::string codec, Format format, const Machine::Work& work,
                          const std::function<std::int64_t()>& finish) {
    Measurement row = start_row(std::move(codec), "encode", 1);
    row.floor_ms = add_ms(machine_, residual_.view(), gradient_.view());
    const auto prepare = [&](bool last) {
      renew(last);
      if (last) machine_.fill(room_.view());
    };
    row.ms = median_ms(machine_, size_, prepare, work);

    const ConstView message = room_.view().slice(0, std::clamp(finish(), nd4j::header_words, room_.size()));
    row.result_right = holds([&] {
      zero(expected_.view(), stream());
      codec_.decode({&message, 1}, expected_.view(), {}, stream());
      const std::int64_t wrong = machine_.count(
          BreaksRule{floats(sums_), floats(expected_), floats(residual_), rule(format)}, size_);
      codec_.check();
      return wrong == 0;
    });
    row.contents = inspect(message);
    return row;
  }

  std::shared_future<std::optional<Contents>> inspect(ConstView message) {
    return inspect_later(machine_, message, [size = size_](ConstView words, Contents& contents) {
      return inspect_words(words, size, contents);
    });
  }

  Machine& machine_;
  const Gradients& gradients_;
  std::int64_t size_;
  nd4j::Codec codec_;
  Buffer residual_;
  Buffer gradient_;
  Buffer sums_;  ///< The sum of the two above, before an encode.
  Buffer expected_;
  Buffer room_;
  float threshold_ = 0;
  std::uint64_t number_ = 0;
};

}  // namespace

void measure_nd4j(Machine& machine, const Gradients& gradients, std::int64_t elements,
                  std::vector<Measurement>& rows) {
  Nd4jRows original(machine, gradients, elements);
  for (const Format format : {Format::threshold, Format::bitmap}) {
    rows.push_back(original.encode(format));
    rows.push_back(original.decode(format));
  }
  for (const std::unique_ptr<Baseline>& baseline : machine.baselines())
    rows.push_back(original.encode(*baseline));
}

}  // namespace gradwire::cli::bench
