#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "gradwire/buffer.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

namespace detail {

class [[gnu::visibility("hidden")]] Mirror;

/// One open use of a Mirror, which ends with this object.
class MirrorUse {
 public:
  MirrorUse(std::shared_ptr<Mirror> mirror, std::int64_t number)
      : mirror_(std::move(mirror)), number_(number) {}
  MirrorUse(MirrorUse&&) noexcept = default;
  MirrorUse& operator=(MirrorUse&&) = delete;
  ~MirrorUse();

 private:
  std::shared_ptr<Mirror> mirror_;
  std::int64_t number_;
};

}  // namespace detail

/// The same elements on a device and on the host. Each side is allocated when it is first used, and copied
/// whole, only when it is used while stale. Events order the accesses as they were made, on whatever streams.
/// Accesses that are open at once must all read, or all be on one side and stream. It is thread-safe.
class MirroredBuffer {
 public:
  /// Queue all work on the view before the access ends.
  template <class Void>
  class Access {
   public:
    [[nodiscard]] BasicView<Void> view() const& { return view_; }
    void view() const&& = delete;  ///< The access would end before the view is used.

   private:
    friend class MirroredBuffer;
    Access(detail::MirrorUse use, View view) : use_(std::move(use)), view_(view) {}

    detail::MirrorUse use_;
    View view_;
  };
  using Reading = Access<const void>;
  using Writing = Access<void>;

  enum class Contents : std::uint8_t {
    keep,
    discard,  ///< Every element will be written, so a whole buffer needs no copy first.
  };

  struct Copies {
    std::int64_t to_device = 0;
    std::int64_t to_host = 0;
  };

  /// Reading is an error until something has been written.
  MirroredBuffer(Device device, DType dtype, std::int64_t size);
  /// Takes `contents`, on which no work may be pending, as its side: the host's if it is in host memory.
  MirroredBuffer(Device device, Buffer contents);

  // The device's side, for work on `stream`. Once both sides are allocated these wait only for another
  // thread's access, or for an upload from a buffer that was taken over and is not pinned.
  [[nodiscard]] Reading read(Stream stream) const;
  [[nodiscard]] Writing write(Stream stream, Contents contents = Contents::keep);

  // The host's side. These wait only for the work that they depend on.
  [[nodiscard]] Reading read_on_host() const;
  [[nodiscard]] Writing write_on_host(Contents contents = Contents::keep);

  /// A part that shares the memory, the staleness and the order with this buffer, as a copy of it does.
  [[nodiscard]] MirroredBuffer slice(std::int64_t offset, std::int64_t count) const;

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] Copies copies() const;

 private:
  template <class Void>
  [[nodiscard]] Access<Void> open(bool on_host, Stream stream, Contents contents) const;

  std::shared_ptr<detail::Mirror> mirror_;
  std::int64_t offset_ = 0;
  std::int64_t size_;
};

}  // namespace gradwire

#pragma GCC visibility pop
