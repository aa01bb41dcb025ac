#pragma once

#include <deque>
#include <exception>
#include <optional>
#include <vector>

#include "core/streams.hpp"
#include "gradwire/workspace.hpp"

namespace gradwire::detail {

class ThreadScopes;

/// A workspace's memory and scopes.
class WorkspaceCore : public Arena {
 public:
  WorkspaceCore(Workspace& of, Device on, WorkspaceOptions settings, Stream own_stream);
  WorkspaceCore(const WorkspaceCore&) = delete;
  WorkspaceCore& operator=(const WorkspaceCore&) = delete;
  ~WorkspaceCore() = default;

  /// Without a stream, the scope takes that of what is around it.
  [[nodiscard]] ScopeId enter(std::optional<Stream> on);
  void leave(ScopeId scope) noexcept;
  [[nodiscard]] void* allocate(ScopeId scope, DType dtype, std::int64_t size);
  void learn();

  [[nodiscard]] ScopeId scope_at(std::size_t depth) { return {this, depth, open[depth]}; }
  /// Throws if no scope is open.
  [[nodiscard]] ScopeId innermost_scope();
  [[nodiscard]] Stream stream_of(ScopeId scope) const { return marks_[scope.depth].stream; }
  /// Later work on `second` waits for the work that is on `first` now.
  void order(Stream first, Stream second);
  /// The host's side of what a mirrored workspace has handed out.
  [[nodiscard]] void* mirror_of(const void* data) const;
  [[nodiscard]] WorkspaceStats stats() const;
  /// For messages.
  [[nodiscard]] std::string title() const;

  Workspace& workspace;
  const Device device;
  const WorkspaceOptions options;
  Stream const stream;                   // NOLINT(misc-misplaced-const): the handle is what stays.
  std::shared_ptr<ThreadScopes> thread;  ///< Only a named workspace has it.

 private:
  struct Memory {
    Buffer main;
    Buffer mirror;

    [[nodiscard]] std::byte* start() const { return static_cast<std::byte*>(main.view().data); }
    [[nodiscard]] std::size_t bytes() const { return main.view().bytes(); }
  };

  struct Outside {
    Memory memory;
    std::size_t depth;       ///< The depth of the scope that frees it, or 0 if it is kept for longer.
    std::int64_t due_cycle;  ///< In a cyclic workspace it is freed when this cycle ends.
    bool held;
  };

  /// What a scope goes back to when it ends.
  struct Mark {
    std::byte* next;
    std::size_t outside_demand;
    Stream stream;
  };

  [[nodiscard]] bool is_cyclic() const { return options.reset == WorkspaceOptions::Reset::cyclic; }
  /// The host does not wait for the stream by itself, so it could write to what the GPU still reads.
  [[nodiscard]] bool host_runs_ahead() const { return !block_done_.empty(); }
  [[nodiscard]] std::size_t demand() const { return (next - cycle_start_) + outside_demand_; }
  [[nodiscard]] std::int64_t cycle_when_safe() const;
  [[nodiscard]] Memory make_memory(std::size_t bytes) const;
  [[nodiscard]] void* spill(std::size_t depth, ScratchSpec spec, std::size_t bytes);
  [[nodiscard]] bool should_grow() const;

  void begin_cycle();
  void end_cycle();
  void free_outside(std::size_t from_depth);
  void grow();
  void adopt(Memory memory);

  const std::size_t blocks_;
  Memory memory_;
  std::size_t block_ = 0;
  std::byte* cycle_start_ = nullptr;
  bool block_used_ = false;  ///< By a scope of this cycle that has ended.
  std::size_t depth_ = 0;
  std::array<Mark, max_depth> marks_{};
  std::vector<Outside> outside_;
  std::size_t outside_demand_ = 0;
  std::size_t peak_ = 0;
  std::size_t wanted_ = 0;  ///< The peak since the last attempt to grow.
  std::int64_t scopes_ = 0;
  std::int64_t cycles_ = 0;
  std::int64_t spills_ = 0;
  std::int64_t failed_growths_ = 0;
  /// A cyclic workspace that has been outgrown holds every request outside until this cycle has ended.
  std::optional<std::int64_t> regrow_cycle_;
  Event handover_;
  std::deque<Event> block_done_;
  std::exception_ptr failure_;
};

[[nodiscard]] inline WorkspaceCore& core_of(ScopeId scope) {
  return *static_cast<WorkspaceCore*>(scope.arena);
}

}  // namespace gradwire::detail
