#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "gradwire/workspace.hpp"

namespace gradwire::detail {

/// One thread's named workspaces, and the order in which scopes became current in it.
class ThreadScopes {
 public:
  enum class Kind : std::uint8_t { entered, borrowed, scoped_out };

  [[nodiscard]] static const std::shared_ptr<ThreadScopes>& mine();

  // A workspace may be destroyed in any thread, even after its own has ended.
  void add(WorkspaceCore& core);
  void remove(const WorkspaceCore& core) noexcept;
  [[nodiscard]] Workspace* find(std::string_view name);

  /// `guard` is the object whose end takes the frame away again.
  void push(const void* guard, Kind kind, ScopeId scope);
  void pop(const void* guard) noexcept;

  // These give a scope without an arena if there is none.
  [[nodiscard]] ScopeId current() const { return current_below(frames_.size()); }
  [[nodiscard]] ScopeId current_before(ScopeId entered) const;

  [[nodiscard]] bool has_borrowed(const Arena& arena) const;

 private:
  struct Frame {
    const void* guard;
    Kind kind;
    ScopeId scope;
  };

  [[nodiscard]] ScopeId current_below(std::size_t frame) const;

  std::mutex names_mutex_;
  std::vector<WorkspaceCore*> named_;
  std::vector<Frame> frames_;
};

}  // namespace gradwire::detail
