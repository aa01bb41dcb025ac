#include "share/native/plain_sum.hpp"

#include <numeric>

namespace gradwire {

PlainSum::PlainSum(const ExchangeContext& context)
    : context_(context),
      stamps_(Buffer::zeros(context.device(), DType::float32, context.transport().ranks())) {
  Subgroup all{std::vector<int>(stamps_.size()), context.transport().rank()};
  std::iota(all.ranks.begin(), all.ranks.end(), 0);
  stamp_places_ = {context, all, [&](int rank) { return stamps_.view().slice(rank, 1); }};

  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (std::size_t view = 0; view < context.tensors.size(); ++view) {
      const TensorSpec& tensor = context.store.tensor(context.tensors[view]);
      if (tensor.dtype != dtype || tensor.elements == 0) continue;
      ranges_.push_back({view, 0, tensor.elements, 0, context.residuals.start(context.tensors[view])});
      if (dtype == DType::float16) float16_ranges_.push_back(ranges_.back());
      for (std::int64_t first = 0; first < tensor.elements;) {
        if (pieces_.empty() || pieces_.back().dtype != dtype ||
            pieces_.back().elements == Terms::dense_piece) {
          pieces_.push_back({dtype});
        }
        Piece& piece = pieces_.back();
        const std::int64_t taken = std::min(tensor.elements - first, Terms::dense_piece - piece.elements);
        piece.ranges.push_back({view, first, taken});
        piece.elements += taken;
        first += taken;
      }
    }
  }
  std::int64_t bytes = 0;
  for (const Piece& piece : pieces_) bytes += piece.elements * std::int64_t(size_of(piece.dtype));
  bytes_sent_ = plain_sum_bytes(bytes, context.transport().ranks());
  runs_.reserve(ranges_.size());
  context.transport().reserve(std::max(context.terms.staging.view().bytes(), stamps_.view().bytes()));
}

void PlainSum::run(std::span<const View> gradients, Stream stream) {
  Transport& transport = context_.transport();
  const Device device = context_.device();
  const NativeStore& store = context_.store;
  const Stamp stamp = store.stamp(context_.hash);
  const int ranks = transport.ranks();
  context_.timer.time(Phase::encode, stream, [&] {
    // Dividing first keeps the sum from overflowing.
    launch_op(device, context_.residuals.weigh(context_.mean_weight()), ranges_, gradients, stream);
    launch_op(device, WriteStamps{ranks, stamp_places_.places(), transport.rank(), stamp, store.status()},
              stream);
  });
  context_.timer.time(Phase::exchange, stream,
                      [&] {
                        transport.all_gather(stamps_.view(), stream);
                        for (const Piece& piece : pieces_) sum(piece, gradients, stream);
                      },
                      {.bytes_sent = bytes_sent_});
  launch_op(device, CheckStamps{ranks, stamp_places_.places(), stamp, stamp_places_.sink()}, stream);
  // Finite terms can still overflow in this type. All ranks have the same sums, and find the same.
  launch_op(device, Scan{store.status()}, float16_ranges_, gradients, stream);
}

void PlainSum::sum(const Piece& piece, std::span<const View> gradients, Stream stream) {
  runs_.clear();
  for (const ViewRange& range : piece.ranges) {
    const View view = range.in(gradients);
    if (!runs_.empty() && static_cast<std::byte*>(runs_.back().data) + runs_.back().bytes() == view.data) {
      runs_.back().size += view.size;
    } else {
      runs_.push_back(view);
    }
  }
  if (runs_.size() == 1) {
    context_.transport().all_reduce(runs_.front(), stream);
    return;
  }
  const View staged{context_.terms.staging.view().data, piece.elements, piece.dtype, context_.device()};
  const auto each_run = [&](auto carry) {
    std::int64_t first = 0;
    for (const View& run : runs_) carry(run, staged.slice(std::exchange(first, first + run.size), run.size));
  };
  each_run([&](View run, View place) { copy(run, place, stream); });
  context_.transport().all_reduce(staged, stream);
  each_run([&](View run, View place) { copy(place, run, stream); });
}

void PlainSum::finish(std::span<const View> gradients, Stream stream) const {
  launch_op(context_.device(), context_.residuals.withhold_or_drop(), ranges_, gradients, stream);
}

}  // namespace gradwire
