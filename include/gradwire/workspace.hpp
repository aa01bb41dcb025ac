#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "gradwire/buffer.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

class Workspace;

struct ScratchSpec {
  DType dtype = DType::float32;
  std::int64_t size = 0;  ///< In elements.
};

/// A cycle is an outermost scope. Requests and capacities are rounded up to Buffer::alignment.
struct WorkspaceOptions {
  /// What becomes of a request that does not fit.
  enum class Spill : std::uint8_t {
    external,    ///< It gets an allocation of its own.
    reallocate,  ///< The same, and the workspace grows between cycles.
    fail,        ///< ErrorCode::out_of_memory.
  };
  /// When a workspace without `initial_bytes` takes the size of its largest cycle.
  enum class Learning : std::uint8_t {
    first_cycle,  ///< After the first that allocates.
    over_time,    ///< After `learning_cycles`, or if that is 0, when learn() is called.
    never,
  };
  enum class Reset : std::uint8_t {
    scope,   ///< Every cycle starts at the same address.
    cyclic,  ///< Cycles take turns among 1 + floor(overallocation) blocks.
  };
  enum class Location : std::uint8_t {
    device,
    host,      ///< Pinned, if the workspace is a GPU's.
    mirrored,  ///< Each request gets memory in both places.
  };

  std::string
      name{};  ///< A named workspace belongs to the thread that made it, and its scopes become current.
  std::size_t initial_bytes = 0;
  std::size_t min_bytes = 0;
  std::size_t max_bytes = 0;    ///< It limits the capacity, not spills. 0 is no limit.
  double overallocation = 0.3;  ///< The share that is added to the first capacity. 0 is strict.
  Spill spill = Spill::external;
  Learning learning = Learning::first_cycle;
  std::int64_t learning_cycles = 0;
  Reset reset = Reset::scope;
  Location location = Location::device;
  /// On the CPU: map this file, as long as it is or as `initial_bytes` says. It is never made shorter.
  std::filesystem::path file{};

  /// A workspace that allocates once, when it is made.
  [[nodiscard]] static WorkspaceOptions fixed(std::size_t bytes) {
    return {.initial_bytes = bytes, .overallocation = 0, .spill = Spill::fail, .learning = Learning::never};
  }
};

/// Sizes are in bytes, padding included.
struct WorkspaceStats {
  std::size_t capacity = 0;
  std::size_t block = 0;    ///< The most that one cycle can have of the capacity.
  std::size_t offset = 0;   ///< Where the next request would start.
  std::size_t peak = 0;     ///< The most that a cycle has had at once, spills included.
  std::size_t spilled = 0;  ///< Now outside the workspace.
  std::size_t held = 0;     ///< The same, for requests that outgrew a cyclic workspace's block.
  std::int64_t requests = 0;
  std::int64_t spills = 0;          ///< Requests so far that were spilled or held.
  std::int64_t failed_growths = 0;  ///< For lack of memory. The workspace then keeps its size, and spills.
  std::int64_t cycles = 0;
};

namespace detail {

/// The part of a workspace that inline code uses.
struct Arena {
  static constexpr std::size_t max_depth = 32;

  [[nodiscard]] static constexpr std::size_t padded(std::size_t bytes) {
    return (bytes + Buffer::alignment - 1) & ~(Buffer::alignment - 1);
  }

  std::byte* next = nullptr;
  std::byte* end = nullptr;
  std::int64_t innermost = 0;
  std::int64_t requests = 0;
  Device memory_device;
  /// The scopes' numbers, or 0. None is used twice, which is how a stale handle is known.
  std::array<std::int64_t, max_depth> open{};
};

struct ScopeId {
  Arena* arena = nullptr;
  std::size_t depth = 0;
  std::int64_t number = 0;

  [[nodiscard]] bool is_open() const { return arena->open[depth] == number; }
  friend bool operator==(const ScopeId&, const ScopeId&) = default;
};

class [[gnu::visibility("hidden")]] WorkspaceCore;

[[nodiscard]] void* allocate_slowly(ScopeId scope, DType dtype, std::int64_t size);
[[noreturn]] void refuse_stale_scratch();

}  // namespace detail

/// Uninitialised memory that lasts until its scope ends, or ordinary memory that lasts as long as the handle
/// and its copies. The handle must not outlive the workspace.
class Scratch {
 public:
  /// For work on `stream`. From this thread's current scope, which must have that device's memory and that
  /// stream. Ordinary if there is none.
  [[nodiscard]] static Scratch make(Device device, DType dtype, std::int64_t size, Stream stream);

  /// Throws once the scope has ended, even if a newer one has the same address. A view that was taken before
  /// is not checked, so keep the handle and not the view.
  [[nodiscard]] View view() const {
    if (scope_.arena != nullptr && !scope_.is_open()) detail::refuse_stale_scratch();
    return view_;
  }
  /// A mirrored workspace's other side, which `copy` fills. Otherwise view(), if that is in host memory.
  [[nodiscard]] View host_view() const;

  // Copies of view() that outlast its scope, made after the work on its stream. They wait for that
  // work, unless they go from one scope to another in the memory of one GPU.
  [[nodiscard]] Buffer detach() const;
  /// In the scope that is around this one, or in ordinary memory if there is none.
  [[nodiscard]] Scratch to_parent() const;
  /// In the workspace's innermost scope.
  [[nodiscard]] Scratch to(Workspace& workspace) const;

 private:
  friend class Workspace;
  Scratch(detail::ScopeId scope, View view) : scope_(scope), view_(view) {}
  Scratch(Buffer ordinary, Stream stream);

  [[nodiscard]] static Scratch in(detail::ScopeId scope, DType dtype, std::int64_t size);
  [[nodiscard]] Scratch copy_to(detail::ScopeId scope) const;
  void wait() const;

  detail::ScopeId scope_;
  View view_;
  std::shared_ptr<Buffer> ordinary_;
  Stream ordinary_stream_ = nullptr;
};

/// An arena for the temporaries of one stream. When a scope ends, its memory is handed out again at once:
/// that is safe because later work on the stream runs later. One thread uses a workspace at a time, and its
/// scopes must not outlive it. Spilling and growing allocate, and wait for the stream when the scope ends.
class Workspace {
 public:
  static constexpr std::size_t max_depth = detail::Arena::max_depth;

  /// Scopes nest. Ending one also ends those inside it. If that fails, the next scope throws the reason.
  class Scope {
   public:
    /// For work on the stream of the workspace's scope around it, or on the workspace's own.
    explicit Scope(Workspace& workspace);
    /// For work on another stream, which events order after earlier scopes and before later ones.
    Scope(Workspace& workspace, Stream stream);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    /// Aligned like a Buffer. If it throws, nothing has changed.
    [[nodiscard]] Scratch allocate(DType dtype, std::int64_t size) {
      constexpr std::uint64_t never_overflows = std::uint64_t{1} << 56;
      detail::Arena& arena = *id_.arena;
      const auto count = static_cast<std::uint64_t>(size);
      const std::size_t bytes = detail::Arena::padded(count * size_of(dtype));
      void* data = arena.next;
      if (count < never_overflows && arena.innermost == id_.number &&
          bytes <= static_cast<std::size_t>(arena.end - arena.next)) [[likely]] {
        arena.next += bytes;
        ++arena.requests;
      } else {
        data = detail::allocate_slowly(id_, dtype, size);
      }
      return {id_, View{data, size, dtype, arena.memory_device}};
    }

   private:
    detail::ScopeId id_;
  };

  /// Makes a workspace's innermost scope current again. What is allocated lasts as long as that scope.
  class Borrow {
   public:
    explicit Borrow(Workspace& workspace);
    Borrow(const Borrow&) = delete;
    Borrow& operator=(const Borrow&) = delete;
    ~Borrow();
  };

  /// Leaves no scope current, so that Scratch::make gives ordinary memory.
  class ScopeOut {
   public:
    ScopeOut();
    ScopeOut(const ScopeOut&) = delete;
    ScopeOut& operator=(const ScopeOut&) = delete;
    ~ScopeOut();
  };

  Workspace(Device device, const WorkspaceOptions& options, Stream stream);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  /// The smallest capacity that holds all of `plan` at once, in any order.
  [[nodiscard]] static std::size_t required_bytes(std::span<const ScratchSpec> plan);

  /// This thread's workspace of that name, or null.
  [[nodiscard]] static Workspace* find(std::string_view name);
  /// The workspace of this thread's current scope, or null.
  [[nodiscard]] static Workspace* current();

  /// Between cycles: grows to hold the largest so far, or throws.
  void learn();

  [[nodiscard]] Device device() const;
  [[nodiscard]] Stream stream() const;
  [[nodiscard]] WorkspaceStats stats() const;

 private:
  friend class Scratch;

  std::unique_ptr<detail::WorkspaceCore> core_;
};

}  // namespace gradwire

#pragma GCC visibility pop
