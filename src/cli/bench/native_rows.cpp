#include <algorithm>
#include <limits>

#include "cli/bench/codec_rows.hpp"

namespace gradwire::cli::bench {
namespace {

constexpr std::int64_t tile_elements = 4096;

/// A deferred tile takes no room, and its zeros would raise the entropy of the others' levels. So a bucket's
/// entropy is taken over its kept tiles alone. `nonzero` is how many elements a decode changed.
bool inspect_buckets(ConstView messages, const Layout& layout, double bits, std::int64_t deferred_tiles,
                     std::optional<std::int64_t> nonzero, Contents& contents) {
  const auto elements = static_cast<double>(layout.elements);
  const double deferred = std::min(1.0, static_cast<double>(deferred_tiles * tile_elements) / elements);
  contents = {.slot_fill = 0, .deferred = deferred};
  std::int64_t start = 0;
  std::int64_t entries = 0;
  for (const std::vector<TensorSpec>& tensors : layout.buckets) {
    const std::int64_t bytes = message_bytes(tensors, bits);
    const MessageInfo info = inspect_message(messages.slice(start, bytes), tensors, bits);
    if (!info.finite) return false;
    const auto all = static_cast<double>(info.elements);
    const auto sent = static_cast<double>(info.entries);
    const double of_deferred = choice_bits(sent, all) - choice_bits(sent, all * (1 - deferred));
    contents.entropy_bits += std::max(0.0, (info.entropy_bits * all) - of_deferred) / elements;
    contents.used_bits += static_cast<double>(8 * info.used_bytes) / elements;
    *contents.slot_fill += info.slot_fill * all / elements;
    entries += info.entries;
    start += bytes;
  }
  contents.sent = static_cast<double>(entries) / elements;
  return entries >= nonzero.value_or(0);
}

class NativeRows {
 public:
  NativeRows(Machine& machine, const Gradients& gradients, const Layout& layout)
      : machine_(machine),
        gradients_(gradients),
        layout_(layout),
        gradient_(machine.device(), DType::float32, layout.elements),
        result_(machine.device(), DType::float32, layout.elements),
        expected_(machine.device(), DType::float32, layout.elements) {}

  /// One codec meets a new gradient in each call. The last call must move into its message exactly what it
  /// takes from the residual, and that must be something.
  Measurement encode(double bits, DType dtype) {
    BucketCodecs codecs = make_codecs(bits, dtype);
    const Buffer message(machine_.device(), DType::uint8, codecs.message_bytes());
    const View gradient = as_type(gradient_, dtype);
    const View result = result_.view();
    const View expected = expected_.view();
    const auto tensors = layout_.cut<ConstView>(gradient);
    const std::vector<View> slots = codecs.select(message.view(), 0, 1);

    Measurement row = start_row("encode", bits, dtype, 1);
    std::uint64_t step = 0;
    gradients_.write(step, gradient);
    row.floor_ms = add_ms(machine_, result, gradient);
    std::int64_t deferred = 0;
    const auto prepare = [&](bool last) {
      gradients_.write(step++, gradient);
      if (!last) return;
      deferred = -codecs.deferred_tiles(stream());
      zero(expected, stream());
      add_residuals(codecs, 1, expected);
      machine_.add(expected, gradient);
      machine_.fill(message.view());
    };
    row.ms = median_ms(machine_, size(), prepare, [&] { codecs.encode(tensors, slots, stream()); });

    std::int64_t nonzero = 0;
    row.result_right = holds([&] {
      machine_.fill(result);
      codecs.decode(slots, layout_.cut(result), stream());
      deferred += codecs.deferred_tiles(stream());
      nonzero = count_from(result, std::numeric_limits<float>::denorm_min());
      add_residuals(codecs, 1, result);
      return agrees(result, 0) && (nonzero > 0 || count_from(expected, 0x1p-100F) == 0);
    });
    row.contents = inspect(message.view(), bits, deferred, nonzero);
    return row;
  }

  /// Each rank sends its first message. Their sum must be the sum of the gradients less the residuals.
  void decode(const Budget& budget, std::vector<Measurement>& rows) {
    Buffer messages;
    std::shared_future<std::optional<Contents>> contents;
    const View gradient = gradient_.view();
    zero(expected_.view(), stream());
    for (int rank = 0; rank < ranks; ++rank) {
      BucketCodecs codecs = make_codecs(budget.bits, DType::float32);
      if (rank == 0) messages = Buffer(machine_.device(), DType::uint8, ranks * codecs.message_bytes());
      const std::vector<View> slots = codecs.select(messages.view(), rank, 1);
      gradients_.write(rank, gradient);
      codecs.encode(layout_.cut<ConstView>(gradient), slots, stream());
      add_residuals(codecs, -1, gradient);
      machine_.add(expected_.view(), gradient);
      if (rank == 0) {
        const Buffer joined(machine_.device(), DType::uint8, codecs.message_bytes());
        const std::vector<View> places = codecs.select(joined.view(), 0, 1);
        for (std::size_t i = 0; i < slots.size(); ++i) copy(slots[i], places[i], stream());
        contents = inspect(joined.view(), budget.bits, codecs.deferred_tiles(stream()), std::nullopt);
      } else if (rank + 1 == 2 || rank + 1 == ranks) {
        for (const DType dtype : budget.dtypes) {
          Measurement& row = rows.emplace_back(start_row("decode", budget.bits, dtype, rank + 1));
          row.contents = contents;
          time_decode(codecs, codecs.select(messages.view(), 0, row.messages), row);
        }
      }
      synchronize(machine_.device(), stream());
    }
  }

 private:
  [[nodiscard]] Stream stream() const { return machine_.stream(); }
  [[nodiscard]] std::int64_t size() const { return layout_.elements; }

  static View as_type(const Buffer& floats, DType dtype) {
    View view = floats.view();
    view.dtype = dtype;
    return view;
  }

  [[nodiscard]] BucketCodecs make_codecs(double bits, DType dtype) const {
    return {layout_, machine_.device(), dtype, {.bits = bits, .threads = machine_.threads()}};
  }

  [[nodiscard]] Measurement start_row(const char* op, double bits, DType dtype, int messages) const {
    return {"native", op, gradients_.name(), layout_.name, dtype, size(), bits, messages};
  }

  void time_decode(BucketCodecs& codecs, const std::vector<View>& messages, Measurement& row) {
    const View result = as_type(result_, row.dtype);
    const auto tensors = layout_.cut(result);
    row.floor_ms = fill_ms(machine_, result);
    const auto poison = [&](bool last) {
      if (last) machine_.fill(result);
    };
    row.ms = median_ms(machine_, size(), poison, [&] { codecs.decode(messages, tensors, stream()); });
    // Where large terms cancel, their rounding stays.
    row.result_right = agrees(result, gradients_.bound() * 0x1p-18F);
  }

  void add_residuals(const BucketCodecs& codecs, float factor, View sums) {
    auto* next = sums.as<float>();
    for (const ConstView residual : codecs.residuals()) {
      machine_.apply(AddScaled{next, residual.as<float>(), factor}, residual.size);
      next += residual.size;
    }
  }

  std::int64_t count_from(ConstView values, float least) {
    return machine_.count(Reaches{values.as<float>(), least}, size());
  }

  /// Whether `found` is what is expected, up to `absolute` and the rounding of its type.
  bool agrees(ConstView found, float absolute) {
    float relative = 0x1p-20F;
    if (found.dtype != DType::float32) relative = found.dtype == DType::bfloat16 ? 0x1p-7F : 0x1p-10F;
    absolute += found.dtype == DType::float16 ? 0x1p-24F : std::numeric_limits<float>::min();
    std::int64_t wrong = 0;
    with_gradient_type(found.dtype, [&]<class T>(T) {
      const Differs<T> differs{found.as<T>(), expected_.view().as<float>(), absolute, relative};
      wrong = machine_.count(differs, size());
    });
    return wrong == 0;
  }

  std::shared_future<std::optional<Contents>> inspect(ConstView message, double bits, std::int64_t deferred,
                                                      std::optional<std::int64_t> nonzero) {
    return inspect_later(machine_, message, [=, layout = layout_](ConstView bytes, Contents& contents) {
      return inspect_buckets(bytes, layout, bits, deferred, nonzero, contents);
    });
  }

  Machine& machine_;
  const Gradients& gradients_;
  const Layout& layout_;
  Buffer gradient_;
  Buffer result_;
  Buffer expected_;
};

}  // namespace

void measure_native(Machine& machine, const Gradients& gradients, const Layout& layout,
                    const std::vector<Budget>& budgets, std::vector<Measurement>& rows) {
  NativeRows native(machine, gradients, layout);
  for (const Budget& budget : budgets) {
    for (const DType dtype : budget.dtypes) rows.push_back(native.encode(budget.bits, dtype));
    native.decode(budget, rows);
  }
}

}  // namespace gradwire::cli::bench
