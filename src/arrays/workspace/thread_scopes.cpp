#include "arrays/workspace/thread_scopes.hpp"

#include <algorithm>

#include "arrays/workspace/core.hpp"
#include "core/fail.hpp"

namespace gradwire::detail {

const std::shared_ptr<ThreadScopes>& ThreadScopes::mine() {
  thread_local const auto scopes = std::make_shared<ThreadScopes>();
  return scopes;
}

void ThreadScopes::add(WorkspaceCore& core) {
  if (find(core.options.name) != nullptr) {
    fail(ErrorCode::invalid_argument, "this thread already has a ", core.title());
  }
  const std::scoped_lock lock(names_mutex_);
  named_.push_back(&core);
}

void ThreadScopes::remove(const WorkspaceCore& core) noexcept {
  const std::scoped_lock lock(names_mutex_);
  std::erase(named_, &core);
}

Workspace* ThreadScopes::find(std::string_view name) {
  const std::scoped_lock lock(names_mutex_);
  for (WorkspaceCore* core : named_) {
    if (core->options.name == name) return &core->workspace;
  }
  return nullptr;
}

void ThreadScopes::push(const void* guard, Kind kind, ScopeId scope) {
  frames_.push_back({guard, kind, scope});
}

void ThreadScopes::pop(const void* guard) noexcept {
  std::erase_if(frames_, [&](const Frame& frame) { return frame.guard == guard; });
}

ScopeId ThreadScopes::current_before(ScopeId entered) const {
  const auto frame = std::ranges::find(frames_, entered, &Frame::scope);
  return frame == frames_.end() ? ScopeId{} : current_below(frame - frames_.begin());
}

bool ThreadScopes::has_borrowed(const Arena& arena) const {
  return std::ranges::any_of(frames_, [&](const Frame& frame) {
    return frame.kind == Kind::borrowed && frame.scope.arena == &arena;
  });
}

ScopeId ThreadScopes::current_below(std::size_t frame) const {
  while (frame-- > 0) {
    if (frames_[frame].kind == Kind::scoped_out) break;
    if (frames_[frame].scope.is_open()) return frames_[frame].scope;
  }
  return {};
}

}  // namespace gradwire::detail
