#include "gradwire/mirrored_buffer.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <list>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire {
namespace detail {

/// What a mirrored buffer and its slices share.
class Mirror {
 public:
  struct Use {
    bool on_host;
    Stream stream;
    bool writes;
    std::int64_t number = 0;
  };

  Mirror(Device device, DType dtype, std::int64_t size)
      : device_(device), dtype_(dtype), size_(size), downloads_(device), written_(device), uploaded_(device) {
    if (size < 0) fail(invalid, "a buffer cannot hold ", size, " ", name_of(dtype), " elements");
  }

  void adopt(Buffer contents) {
    const Device place = contents.view().device;
    if (place.is_cuda() && place != device_) {
      fail(invalid, "a mirror on ", name_of(device_), " cannot take a buffer on ", name_of(place));
    }
    sides_[place.is_cuda() ? 0 : 1] = {std::move(contents), true};
  }

  /// Numbers the use, and gives all of its side.
  [[nodiscard]] View open(Use& use, bool discards) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (!device_.is_cuda()) use.stream = nullptr;
    refuse_conflicts(use);
    Side& side = sides_[use.on_host ? 1 : 0];
    Side& other = sides_[use.on_host ? 0 : 1];
    if (!use.writes && !side.current && !other.current && size_ > 0) {
      fail(invalid, "a mirrored buffer was read before anything was written to it");
    }
    if (side.memory.view().data == nullptr) {
      side.memory = use.on_host ? Buffer::on_host(device_, dtype_, size_) : Buffer(device_, dtype_, size_);
    }
    const bool copies = !side.current && other.current && !discards;
    if (use.on_host) {
      prepare_host(use.writes, copies);
    } else {
      prepare_device(use.writes, copies, use.stream);
    }
    use.number = ++uses_;
    open_.push_back(use);
    side.current = true;
    if (use.writes) other.current = false;
    return side.memory.view();
  }

  void close(std::int64_t number) noexcept {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(open_, number, &Use::number);
    const Use use = *found;
    open_.erase(found);
    if (use.on_host) return;
    try {
      (use.writes ? written_ : next_read_event()).record(use.stream);
    } catch (...) {
      failure_ = std::current_exception();  // The order is lost, so every later access fails.
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] MirroredBuffer::Copies copies() {
    const std::scoped_lock lock(mutex_);
    return copies_;
  }

 private:
  static constexpr auto invalid = ErrorCode::invalid_argument;

  struct Side {
    Buffer memory;
    bool current = false;
  };

  void refuse_conflicts(const Use& use) const {
    for (const Use& other : open_) {
      if (!(use.writes || other.writes) || (use.on_host == other.on_host && use.stream == other.stream))
        continue;
      fail(invalid, "a mirrored buffer is still being ", other.writes ? "written" : "read", " on ",
           other.on_host ? "the host" : (use.on_host ? "the device" : "another stream"));
    }
  }

  void prepare_host(bool writes, bool copies) {
    if (writes) uploaded_.wait();
    if (!copies) return;
    written_.hold(downloads_.get());
    copy(sides_[0].memory.view(), sides_[1].memory.view(), downloads_.get());
    synchronize(device_, downloads_.get());
    ++copies_.to_host;
  }

  void prepare_device(bool writes, bool copies, Stream stream) {
    written_.hold(stream);
    if (!writes && !copies) return;
    for (const Event& read : reads_) read.hold(stream);
    spare_events_.splice(spare_events_.end(), reads_);
    if (!copies) return;
    copy(sides_[1].memory.view(), sides_[0].memory.view(), stream);
    written_.record(stream);
    uploaded_.record(stream);
    ++copies_.to_device;
  }

  [[nodiscard]] Event& next_read_event() {
    if (!reads_.empty() && reads_.front().is_done()) {
      spare_events_.splice(spare_events_.end(), reads_, reads_.begin());
    }
    if (spare_events_.empty()) spare_events_.emplace_back(device_);
    reads_.splice(reads_.end(), spare_events_, spare_events_.begin());
    return reads_.back();
  }

  Device device_;
  DType dtype_;
  std::int64_t size_;
  std::mutex mutex_;
  std::array<Side, 2> sides_;  ///< The device's, and the host's.
  OwnedStream downloads_;
  Event written_;           ///< The last write on the device.
  Event uploaded_;          ///< The last read of the host's side by the device.
  std::list<Event> reads_;  ///< On the device since that write, oldest first.
  std::list<Event> spare_events_;
  std::vector<Use> open_;
  std::int64_t uses_ = 0;
  MirroredBuffer::Copies copies_;
  std::exception_ptr failure_;
};

MirrorUse::~MirrorUse() {
  if (mirror_) mirror_->close(number_);
}

}  // namespace detail

MirroredBuffer::MirroredBuffer(Device device, DType dtype, std::int64_t size)
    : mirror_(std::make_shared<detail::Mirror>(device, dtype, size)), size_(size) {}

MirroredBuffer::MirroredBuffer(Device device, Buffer contents)
    : MirroredBuffer(device, contents.view().dtype, contents.size()) {
  mirror_->adopt(std::move(contents));
}

template <class Void>
MirroredBuffer::Access<Void> MirroredBuffer::open(bool on_host, Stream stream, Contents contents) const {
  if (!mirror_) fail(ErrorCode::invalid_argument, "the mirrored buffer was moved from");
  detail::Mirror::Use use{on_host, stream, !std::is_const_v<Void>};
  const View whole = mirror_->open(use, contents == Contents::discard && size_ == mirror_->size());
  return {detail::MirrorUse(mirror_, use.number), whole.slice(offset_, size_)};
}

MirroredBuffer::Reading MirroredBuffer::read(Stream stream) const {
  return open<const void>(false, stream, Contents::keep);
}

MirroredBuffer::Writing MirroredBuffer::write(Stream stream, Contents contents) {
  return open<void>(false, stream, contents);
}

MirroredBuffer::Reading MirroredBuffer::read_on_host() const {
  return open<const void>(true, nullptr, Contents::keep);
}

MirroredBuffer::Writing MirroredBuffer::write_on_host(Contents contents) {
  return open<void>(true, nullptr, contents);
}

MirroredBuffer MirroredBuffer::slice(std::int64_t offset, std::int64_t count) const {
  detail::check_range(offset, count, size_);
  MirroredBuffer part = *this;
  part.offset_ += offset;
  part.size_ = count;
  return part;
}

MirroredBuffer::Copies MirroredBuffer::copies() const { return mirror_ ? mirror_->copies() : Copies{}; }

}  // namespace gradwire
