#include "share/checkpoint/fetch.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "comm/agreement.hpp"
#include "gradwire/buffer.hpp"
#include "share/checkpoint/flat_state.hpp"

namespace gradwire::checkpoint {
namespace {

struct Parcel {
  int file = 0;
  Section piece;
};

/// The pieces that this rank sends and receives. In a round each reader sends one, to all who inherit it.
struct Schedule {
  std::int64_t rounds = 0;  ///< The same on all ranks.
  std::vector<Parcel> sent;
  std::vector<Parcel> received;
  std::int64_t first_receipt = 0;  ///< The round of received[0].
};

Schedule plan(const Transport& transport, std::span<const SavedFile> files, Section Outline::* member) {
  std::vector<bool> travels(files.size());
  for (int rank = 0; rank < transport.ranks(); ++rank) {
    const int file = inherited_file(transport, files, rank);
    if (files[file].reader != rank) travels[file] = true;
  }
  Schedule schedule;
  std::vector<std::int64_t> busy_until(transport.ranks());
  for (int file = 0; file < std::ssize(files); ++file) {
    if (!travels[file]) continue;
    const int reader = files[file].reader;
    const bool sends = reader == transport.rank();
    const bool receives = !sends && file == inherited_file(transport, files, transport.rank());
    if (receives) schedule.first_receipt = busy_until[reader];
    const Section section = files[file].outline.*member;
    for (std::int64_t offset = section.offset; offset < section.end(); offset += piece_bytes) {
      const Parcel parcel{file, {offset, std::min(piece_bytes, section.end() - offset)}};
      if (sends) schedule.sent.push_back(parcel);
      if (receives) schedule.received.push_back(parcel);
      ++busy_until[reader];
    }
  }
  schedule.rounds = std::ranges::max(busy_until);
  return schedule;
}

class Relay {
 public:
  Relay(Transport& transport, std::span<const SavedFile> files)
      : transport_(transport),
        files_(files),
        stream_(transport.device()),
        outgoing_(transport.device(), DType::uint8, piece_bytes),
        incoming_(transport.device(), DType::uint8, piece_bytes),
        host_(piece_bytes) {}

  /// Collective. Either parcel may be null.
  void run_round(const Parcel* out, const Parcel* in, const Sink& sink) {
    std::vector<ConstView> sent(transport_.ranks());
    std::vector<View> received(transport_.ranks());
    comm::succeed_or_fail_together(transport_, [&] {
      if (out == nullptr) return;
      const View staged = outgoing_.view().slice(0, out->piece.bytes);
      files_[out->file].read(out->piece.offset, std::span(host_).first(staged.size));
      copy(on_host(staged.size), staged, stream_.get());
      for (int rank = 0; rank < transport_.ranks(); ++rank) {
        if (rank != transport_.rank() && inherited_file(transport_, files_, rank) == out->file)
          sent[rank] = staged;
      }
    });
    const View arrived = incoming_.view().slice(0, in != nullptr ? in->piece.bytes : 0);
    if (in != nullptr) received[files_[in->file].reader] = arrived;
    transport_.all_to_all(sent, received, stream_.get());
    transport_.synchronize(stream_.get());
    comm::succeed_or_fail_together(transport_, [&] {
      if (in == nullptr) return;
      copy(arrived, on_host(arrived.size), stream_.get());
      synchronize(transport_.device(), stream_.get());
      sink(std::span(host_).first(arrived.size));
    });
  }

 private:
  View on_host(std::int64_t bytes) { return {host_.data(), bytes, DType::uint8, Device::cpu()}; }

  Transport& transport_;
  std::span<const SavedFile> files_;
  OwnedStream stream_;
  Buffer outgoing_;
  Buffer incoming_;
  std::vector<std::byte> host_;
};

const Parcel* parcel_at(const std::vector<Parcel>& parcels, std::int64_t index) {
  return index >= 0 && index < std::ssize(parcels) ? &parcels[index] : nullptr;
}

constexpr std::int64_t width = sizeof(float);

std::int64_t longest(std::span<const SavedFile> files, Section Outline::* vector) {
  std::int64_t bytes = 0;
  for (const SavedFile& file : files) bytes = std::max(bytes, (file.outline.*vector).bytes);
  return bytes;
}

std::int64_t piece_elements(std::span<const SavedFile> files) {
  const std::int64_t bytes = std::max(longest(files, &Outline::residuals), longest(files, &Outline::dropped));
  return std::min(bytes, piece_bytes) / width;
}

}  // namespace

int inherited_file(const Transport& transport, std::span<const SavedFile> files, int rank) {
  return std::ssize(files) == transport.ranks() ? rank : 0;
}

void fetch(Transport& transport, std::span<const SavedFile> files, Section Outline::* section,
           const Sink& sink) {
  const Schedule schedule = plan(transport, files, section);
  std::optional<Relay> relay;
  comm::succeed_or_fail_together(transport, [&] {
    if (schedule.rounds > 0) relay.emplace(transport, files);
    const SavedFile& file = files[inherited_file(transport, files, transport.rank())];
    if (file.reader == transport.rank())
      stream_section(file.outline.*section, std::bind_front(&SavedFile::read, &file), sink);
  });
  for (std::int64_t round = 0; round < schedule.rounds; ++round) {
    relay->run_round(parcel_at(schedule.sent, round),
                     parcel_at(schedule.received, round - schedule.first_receipt), sink);
  }
}

void take_largest_factors(Transport& transport, std::span<const SavedFile> files, Snapshot& snapshot) {
  const std::vector<const TensorSnapshot*> sorted = by_name(snapshot);
  std::vector<float> largest(sorted.size());
  const auto take = [&](const std::vector<float>& factors) {
    for (std::size_t index = 0; index < factors.size(); ++index) {
      float& factor = largest[index % largest.size()];
      factor = std::max(factor, factors[index]);
    }
  };
  for (const SavedFile& file : files) {
    if (file.reader == transport.rank()) take(file.usual_factors);
  }
  take(comm::gather_records(transport, largest));
  for (std::size_t index = 0; index < sorted.size(); ++index)
    snapshot.tensors[sorted[index] - snapshot.tensors.data()].usual_factor = largest[index];
}

SavedMean::SavedMean(Transport& transport, std::span<const SavedFile> files, const Snapshot& snapshot)
    : transport_(transport),
      files_(files),
      tensors_(by_name(snapshot)),
      stream_(transport.device()),
      on_device_(transport.device(), DType::float32, piece_elements(files)),
      values_(on_device_.size()),
      sums_(on_device_.size()) {}

void SavedMean::read_share(Section Outline::* vector, std::int64_t offset, std::span<float> piece) {
  std::ranges::fill(sums_, 0);
  for (const SavedFile& file : files_) {
    const Section section = file.outline.*vector;
    if (file.reader != transport_.rank() || section.bytes == 0) continue;
    file.read(section.offset + offset, std::as_writable_bytes(piece));
    std::int64_t end = -offset / width;  // Where a tensor ends, counted from the start of the piece.
    for (std::size_t tensor = 0, index = 0; index < piece.size(); ++tensor) {
      end += tensors_[tensor]->elements;
      const double own = file.usual_factors[tensor];
      const double weight = own > 0 ? own / tensors_[tensor]->usual_factor : 1;
      for (; index < piece.size() && std::cmp_less(index, end); ++index)
        sums_[index] += weight * piece[index];
    }
  }
  // Dividing before the sum over ranks keeps that from overflowing.
  const auto ranks = static_cast<double>(files_.size());
  for (std::size_t index = 0; index < piece.size(); ++index)
    piece[index] = static_cast<float>(sums_[index] / ranks);
}

void SavedMean::stream(Section Outline::* vector, float factor, const Sink& sink) {
  const std::int64_t bytes = longest(files_, vector);
  for (std::int64_t offset = 0; offset < bytes; offset += piece_bytes) {
    const std::span piece = std::span(values_).first(std::min(bytes - offset, piece_bytes) / width);
    const View shared = on_device_.view().slice(0, std::ssize(piece));
    comm::succeed_or_fail_together(transport_, [&] {
      read_share(vector, offset, piece);
      copy(view_of(piece), shared, stream_.get());
    });
    transport_.all_reduce(shared, stream_.get());
    transport_.synchronize(stream_.get());
    comm::succeed_or_fail_together(transport_, [&] {
      copy(shared, view_of(piece), stream_.get());
      synchronize(transport_.device(), stream_.get());
      for (float& value : piece) value *= factor;
      sink(std::as_bytes(piece));
    });
  }
}

}  // namespace gradwire::checkpoint
