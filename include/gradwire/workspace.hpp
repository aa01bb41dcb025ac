#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/buffer.hpp"

namespace gradwire {

class Workspace;

struct ScratchSpec {
  DType dtype = DType::float32;
  std::int64_t size = 0;  ///< In elements.
};

/// In bytes, padding included, but for the two counts.
struct WorkspaceStats {
  std::size_t capacity = 0;
  std::size_t in_use = 0;
  std::size_t peak = 0;
  std::int64_t allocations = 0;
  std::int64_t scopes = 0;
};

/// Uninitialised memory that lasts until its scope ends. The handle must not outlive the workspace.
class Scratch {
 public:
  /// Throws once the scope has ended, even if a newer one has the same address. A view that was taken before
  /// is not checked, so keep the handle and not the view.
  [[nodiscard]] View view() const;

 private:
  friend class Workspace;
  Scratch(const Workspace& workspace, std::int64_t scope, View view)
      : workspace_(&workspace), scope_(scope), view_(view) {}

  const Workspace* workspace_;
  std::int64_t scope_;
  View view_;
};

/// An arena of a fixed size for the temporaries of one stream. Only its construction allocates. When a scope
/// ends, its memory is handed out again at once: that is safe because later work on the stream runs later.
/// Work on any other stream must have been waited for by then. One thread uses a workspace at a time.
class Workspace {
 public:
  /// Scopes nest. Ending one also ends those inside it.
  class Scope {
   public:
    explicit Scope(Workspace& workspace);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    /// Aligned like a Buffer. Only the innermost scope can allocate. Throws ErrorCode::out_of_memory, and
    /// changes nothing, if the workspace is too small.
    [[nodiscard]] Scratch allocate(DType dtype, std::int64_t size);

   private:
    Workspace& workspace_;
    std::int64_t number_;
  };

  static constexpr std::size_t max_depth = 32;

  Workspace(Device device, std::size_t bytes, Stream stream);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() = default;

  /// The smallest capacity that holds all of `plan` at once, in any order.
  [[nodiscard]] static std::size_t required_bytes(std::span<const ScratchSpec> plan);

  [[nodiscard]] Device device() const { return memory_.view().device; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] WorkspaceStats stats() const { return stats_; }

 private:
  friend class Scratch;

  struct OpenScope {
    std::int64_t number;  // Never used twice, which is how a stale handle is known.
    std::size_t start;
  };

  [[nodiscard]] bool is_open(std::int64_t scope) const;

  Buffer memory_;
  Stream stream_;
  std::vector<OpenScope> open_;
  WorkspaceStats stats_;
};

}  // namespace gradwire
