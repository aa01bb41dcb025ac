#include "gradwire/workspace.hpp"

#include "arrays/workspace/core.hpp"
#include "arrays/workspace/sizing.hpp"
#include "arrays/workspace/thread_scopes.hpp"
#include "core/fail.hpp"

namespace gradwire {
namespace {

using detail::ScopeId;
using detail::ThreadScopes;
using detail::WorkspaceCore;

constexpr auto invalid = ErrorCode::invalid_argument;

void require_own_thread(const WorkspaceCore& core) {
  if (core.thread && core.thread != ThreadScopes::mine()) fail(invalid, core.title(), " is another thread's");
}

ScopeId enter(WorkspaceCore& core, const void* guard, std::optional<Stream> stream) {
  require_own_thread(core);
  const ScopeId scope = core.enter(stream);
  try {
    if (core.thread) core.thread->push(guard, ThreadScopes::Kind::entered, scope);
  } catch (...) {
    core.leave(scope);
    throw;
  }
  return scope;
}

}  // namespace

void* detail::allocate_slowly(ScopeId scope, DType dtype, std::int64_t size) {
  return core_of(scope).allocate(scope, dtype, size);
}

Workspace::Scope::Scope(Workspace& workspace) : id_(enter(*workspace.core_, this, std::nullopt)) {}

Workspace::Scope::Scope(Workspace& workspace, Stream stream) : id_(enter(*workspace.core_, this, stream)) {}

Workspace::Scope::~Scope() {
  WorkspaceCore& core = core_of(id_);
  if (core.thread) core.thread->pop(this);
  core.leave(id_);
}

Workspace::Borrow::Borrow(Workspace& workspace) {
  WorkspaceCore& core = *workspace.core_;
  require_own_thread(core);
  ThreadScopes& scopes = *ThreadScopes::mine();
  if (scopes.has_borrowed(core)) fail(invalid, core.title(), " is already borrowed");
  scopes.push(this, ThreadScopes::Kind::borrowed, core.innermost_scope());
}

Workspace::Borrow::~Borrow() { ThreadScopes::mine()->pop(this); }

Workspace::ScopeOut::ScopeOut() { ThreadScopes::mine()->push(this, ThreadScopes::Kind::scoped_out, {}); }

Workspace::ScopeOut::~ScopeOut() { ThreadScopes::mine()->pop(this); }

Workspace::Workspace(Device device, const WorkspaceOptions& options, Stream stream)
    : core_(std::make_unique<WorkspaceCore>(*this, device, options, stream)) {
  if (options.name.empty()) return;
  core_->thread = ThreadScopes::mine();
  core_->thread->add(*core_);
}

Workspace::~Workspace() {
  if (core_->thread) core_->thread->remove(*core_);
}

std::size_t Workspace::required_bytes(std::span<const ScratchSpec> plan) {
  std::size_t total = 0;
  for (const ScratchSpec& spec : plan) {
    total += sizing::request_bytes(spec);
    if (total > sizing::largest_block({})) fail(invalid, "a workspace cannot hold ", total, " bytes");
  }
  return total;
}

Workspace* Workspace::find(std::string_view name) { return ThreadScopes::mine()->find(name); }

Workspace* Workspace::current() {
  const ScopeId scope = ThreadScopes::mine()->current();
  return scope.arena == nullptr ? nullptr : &core_of(scope).workspace;
}

void Workspace::learn() { core_->learn(); }

Device Workspace::device() const { return core_->device; }

Stream Workspace::stream() const { return core_->stream; }

WorkspaceStats Workspace::stats() const { return core_->stats(); }

}  // namespace gradwire
