#include "gradwire/workspace.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"

namespace gradwire {
namespace {

constexpr std::size_t max_bytes = std::numeric_limits<std::int64_t>::max();

std::size_t padded_bytes(ScratchSpec spec) {
  const std::size_t element = size_of(spec.dtype);
  if (spec.size < 0 || static_cast<std::size_t>(spec.size) > (max_bytes - Buffer::alignment) / element) {
    fail(ErrorCode::invalid_argument, "a workspace cannot hold ", spec.size, " ", name_of(spec.dtype),
         " elements");
  }
  const std::size_t bytes = static_cast<std::size_t>(spec.size) * element;
  return (bytes + Buffer::alignment - 1) / Buffer::alignment * Buffer::alignment;
}

std::int64_t checked_capacity(std::size_t bytes) {
  if (bytes > max_bytes) fail(ErrorCode::invalid_argument, "a workspace cannot hold ", bytes, " bytes");
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

View Scratch::view() const {
  if (!workspace_->is_open(scope_)) {
    fail(ErrorCode::invalid_argument, "scratch memory was used after its workspace scope had ended");
  }
  return view_;
}

Workspace::Workspace(Device device, std::size_t bytes, Stream stream)
    : memory_(device, DType::uint8, checked_capacity(bytes)), stream_(stream), stats_{.capacity = bytes} {
  open_.reserve(max_depth);
}

std::size_t Workspace::required_bytes(std::span<const ScratchSpec> plan) {
  std::size_t total = 0;
  for (const ScratchSpec& spec : plan) {
    total = static_cast<std::size_t>(checked_capacity(total + padded_bytes(spec)));
  }
  return total;
}

bool Workspace::is_open(std::int64_t scope) const {
  return std::ranges::find(open_, scope, &OpenScope::number) != open_.end();
}

Workspace::Scope::Scope(Workspace& workspace) : workspace_(workspace), number_(workspace.stats_.scopes) {
  if (workspace.open_.size() == max_depth) {
    fail(ErrorCode::invalid_argument, "workspace scopes nest at most ", max_depth, " deep");
  }
  workspace.open_.push_back({number_, workspace.stats_.in_use});
  ++workspace.stats_.scopes;
}

Workspace::Scope::~Scope() {
  auto& open = workspace_.open_;
  const auto self = std::ranges::find(open, number_, &OpenScope::number);
  if (self == open.end()) return;
  workspace_.stats_.in_use = self->start;
  open.erase(self, open.end());
}

Scratch Workspace::Scope::allocate(DType dtype, std::int64_t size) {
  if (workspace_.open_.empty() || workspace_.open_.back().number != number_) {
    fail(ErrorCode::invalid_argument, "only the innermost open scope of a workspace can allocate");
  }
  WorkspaceStats& stats = workspace_.stats_;
  const std::size_t bytes = padded_bytes({dtype, size});
  if (bytes > stats.capacity - stats.in_use) {
    fail(ErrorCode::out_of_memory, size, " ", name_of(dtype), " elements need ", bytes,
         " bytes, but the workspace has ", stats.capacity - stats.in_use, " of ", stats.capacity, " left");
  }
  std::byte* data = static_cast<std::byte*>(workspace_.memory_.view().data) + stats.in_use;
  stats.in_use += bytes;
  stats.peak = std::max(stats.peak, stats.in_use);
  ++stats.allocations;
  return {workspace_, number_, View{data, size, dtype, workspace_.device()}};
}

}  // namespace gradwire
