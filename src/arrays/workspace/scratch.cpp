#include <limits>
#include <memory>

#include "arrays/workspace/core.hpp"
#include "arrays/workspace/thread_scopes.hpp"
#include "core/fail.hpp"
#include "gradwire/allocators.hpp"

namespace gradwire {
namespace {

using detail::ScopeId;
using detail::ThreadScopes;
using detail::WorkspaceCore;

constexpr auto invalid = ErrorCode::invalid_argument;

void wait_for(ScopeId scope) { synchronize(core_of(scope).device, core_of(scope).stream_of(scope)); }

}  // namespace

void detail::refuse_stale_scratch() {
  fail(invalid, "scratch memory was used after its workspace scope had ended");
}

Scratch::Scratch(Buffer ordinary, Stream stream)
    : view_(ordinary.view()),
      ordinary_(std::make_shared<Buffer>(std::move(ordinary))),
      ordinary_stream_(stream) {}

void Scratch::wait() const {
  if (scope_.arena == nullptr) {
    synchronize(view_.device, ordinary_stream_);
  } else {
    wait_for(scope_);
  }
}

Scratch Scratch::in(ScopeId scope, DType dtype, std::int64_t size) {
  return {scope, View{allocate_slowly(scope, dtype, size), size, dtype, scope.arena->memory_device}};
}

Scratch Scratch::make(Device device, DType dtype, std::int64_t size, Stream stream) {
  const ScopeId scope = ThreadScopes::mine()->current();
  if (scope.arena == nullptr) return {Buffer(device, dtype, size), stream};
  if (scope.arena->memory_device != device) {
    fail(invalid, core_of(scope).title(), " is current, and has memory on ",
         name_of(scope.arena->memory_device), ", not on ", name_of(device));
  }
  if (device.is_cuda() && core_of(scope).stream_of(scope) != stream) {
    fail(invalid, core_of(scope).title(), " is current, and its scope is for another stream");
  }
  return in(scope, dtype, size);
}

View Scratch::host_view() const {
  const View main = view();
  if (scope_.arena != nullptr && core_of(scope_).options.location == WorkspaceOptions::Location::mirrored) {
    return {core_of(scope_).mirror_of(main.data), main.size, main.dtype, Device::cpu()};
  }
  if (main.device.is_cuda()) {
    fail(invalid, "this scratch memory is on ", name_of(main.device),
         " alone; only a host or a mirrored workspace has host memory");
  }
  return main;
}

Buffer Scratch::detach() const {
  const View source = view();
  wait();
  return Buffer::copy_of(source, source.device);
}

Scratch Scratch::to_parent() const {
  static_cast<void>(view());
  if (scope_.arena == nullptr) return *this;
  WorkspaceCore& core = core_of(scope_);
  ScopeId parent;
  if (core.thread) {
    parent = core.thread->current_before(scope_);
  } else if (scope_.depth > 0) {
    parent = core.scope_at(scope_.depth - 1);
  }
  return parent.arena == nullptr ? Scratch(detach(), core.stream_of(scope_)) : copy_to(parent);
}

Scratch Scratch::to(Workspace& workspace) const { return copy_to(workspace.core_->innermost_scope()); }

Scratch Scratch::copy_to(ScopeId scope) const {
  const View source = view();
  const Scratch target = in(scope, source.dtype, source.size);
  WorkspaceCore& core = core_of(scope);
  Stream stream = core.stream_of(scope);
  if (scope_.arena != nullptr && source.device.is_cuda() && source.device == target.view_.device) {
    Stream own = core_of(scope_).stream_of(scope_);
    core.order(own, stream);
    copy(source, target.view_, stream);
    core.order(stream, own);
    return target;
  }
  wait();
  wait_for(scope);
  const Device copier = target.view_.device.is_cuda() ? target.view_.device : source.device;
  const OwnedStream aside(copier);
  copy(source, target.view_, aside.get());
  synchronize(copier, aside.get());
  return target;
}

ScratchResource::ScratchResource(Workspace::Scope& scope) : scope_(scope) {
  static_cast<void>(scope.allocate(DType::uint8, 0).host_view());
}

void* ScratchResource::do_allocate(std::size_t bytes, std::size_t alignment) {
  const std::size_t slack = alignment > Buffer::alignment ? alignment - Buffer::alignment : 0;
  if (bytes > std::numeric_limits<std::int64_t>::max() - slack) throw std::bad_array_new_length();
  std::size_t room = std::max<std::size_t>(bytes, 1) + slack;
  void* data = scope_.allocate(DType::uint8, static_cast<std::int64_t>(room)).host_view().data;
  return std::align(alignment, bytes, data, room);
}

}  // namespace gradwire
