#include "arrays/workspace/core.hpp"

#include <algorithm>
#include <utility>

#include "arrays/mapping.hpp"
#include "arrays/workspace/sizing.hpp"
#include "core/fail.hpp"

namespace gradwire::detail {
namespace {

using Spill = WorkspaceOptions::Spill;
using Learning = WorkspaceOptions::Learning;
using Location = WorkspaceOptions::Location;

constexpr auto invalid = ErrorCode::invalid_argument;

WorkspaceOptions checked(WorkspaceOptions options, Device device) {
  sizing::check(options, device);
  require_available(device);
  return options;
}

}  // namespace

WorkspaceCore::WorkspaceCore(Workspace& of, Device on, WorkspaceOptions settings, Stream own_stream)
    : workspace(of),
      device(on),
      options(checked(std::move(settings), on)),
      stream(own_stream),
      blocks_(sizing::blocks(options)),
      handover_(on) {
  memory_device = options.location == Location::host ? Device::cpu() : device;
  if (device.is_cuda() && options.location != Location::device) {
    while (block_done_.size() < blocks_) block_done_.emplace_back(device);
  }
  const std::size_t capacity = sizing::initial_block(options) * blocks_;
  adopt(options.file.empty() ? make_memory(capacity) : Memory{map_file(options.file, capacity)});
}

ScopeId WorkspaceCore::enter(std::optional<Stream> on) {
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (depth_ == max_depth) fail(invalid, "workspace scopes nest at most ", max_depth, " deep");
  Stream around = depth_ == 0 ? stream : marks_[depth_ - 1].stream;
  order(around, on.value_or(around));
  if (depth_ == 0) begin_cycle();
  marks_[depth_] = {next, outside_demand_, on.value_or(around)};
  innermost = open[depth_] = ++scopes_;
  return scope_at(depth_++);
}

void WorkspaceCore::leave(ScopeId scope) noexcept {
  if (!scope.is_open()) return;
  peak_ = std::max(peak_, demand());
  wanted_ = std::max(wanted_, demand());
  block_used_ = block_used_ || next != cycle_start_;
  const std::size_t deepest = std::exchange(depth_, scope.depth);
  for (std::size_t depth = depth_; depth < deepest; ++depth) open[depth] = 0;
  innermost = depth_ == 0 ? 0 : open[depth_ - 1];
  const bool gives_back = depth_ == 0 || !host_runs_ahead();
  if (gives_back) {
    next = marks_[depth_].next;
    outside_demand_ = marks_[depth_].outside_demand;
  }
  if (regrow_cycle_) end = next;
  try {
    for (std::size_t depth = deepest; depth-- > depth_;) {
      order(marks_[depth].stream, depth == 0 ? stream : marks_[depth - 1].stream);
    }
    if (depth_ == 0) {
      end_cycle();
    } else if (gives_back) {
      free_outside(depth_);
    }
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void* WorkspaceCore::allocate(ScopeId scope, DType dtype, std::int64_t size) {
  if (!scope.is_open()) fail(invalid, "a workspace scope that has ended cannot allocate");
  const std::size_t bytes = sizing::request_bytes({dtype, size});
  // An inner scope on another stream may have had this memory.
  order(marks_[depth_ - 1].stream, stream_of(scope));
  const bool fits = bytes <= static_cast<std::size_t>(end - next);
  void* data = fits ? std::exchange(next, next + bytes) : spill(scope.depth, {dtype, size}, bytes);
  ++requests;
  for (std::size_t inner = scope.depth + 1; inner < depth_; ++inner) {
    marks_[inner].next = next;
    marks_[inner].outside_demand = outside_demand_;
  }
  return data;
}

void WorkspaceCore::learn() {
  if (depth_ > 0) fail(invalid, title(), " cannot learn while a scope is open");
  if (options.learning == Learning::never || !options.file.empty()) fail(invalid, title(), " never learns");
  wanted_ = peak_;
  grow();
}

ScopeId WorkspaceCore::innermost_scope() {
  if (depth_ == 0) fail(invalid, title(), " has no open scope");
  return scope_at(depth_ - 1);
}

void WorkspaceCore::order(Stream first, Stream second) {
  if (first == second) return;
  handover_.record(first);
  handover_.hold(second);
}

void* WorkspaceCore::mirror_of(const void* data) const {
  const auto* place = static_cast<const std::byte*>(data);
  for (const Outside& outside : outside_) {
    if (outside.memory.start() == place) return outside.memory.mirror.view().data;
  }
  return static_cast<std::byte*>(memory_.mirror.view().data) + (place - memory_.start());
}

WorkspaceStats WorkspaceCore::stats() const {
  WorkspaceStats stats{.capacity = block_ * blocks_,
                       .block = block_,
                       .offset = static_cast<std::size_t>(next - memory_.start()),
                       .peak = std::max(peak_, demand()),
                       .requests = requests,
                       .spills = spills_,
                       .failed_growths = failed_growths_,
                       .cycles = cycles_};
  for (const Outside& outside : outside_)
    (outside.held ? stats.held : stats.spilled) += outside.memory.bytes();
  return stats;
}

std::string WorkspaceCore::title() const {
  return options.name.empty() ? "the workspace" : concat("workspace \"", options.name, "\"");
}

/// A step is one turn through the blocks. What is held outlasts its own step and two more.
std::int64_t WorkspaceCore::cycle_when_safe() const {
  const auto blocks = static_cast<std::int64_t>(blocks_);
  const std::int64_t step = std::max<std::int64_t>(cycles_ - 1, 0) / blocks;
  return ((step + 3) * blocks) + 1;
}

WorkspaceCore::Memory WorkspaceCore::make_memory(std::size_t bytes) const {
  const auto size = static_cast<std::int64_t>(bytes);
  const auto on_host = [&] { return Buffer::on_host(device, DType::uint8, size); };
  if (options.location == Location::host) return {on_host()};
  return {Buffer(device, DType::uint8, size), options.location == Location::mirrored ? on_host() : Buffer()};
}

void* WorkspaceCore::spill(std::size_t depth, ScratchSpec spec, std::size_t bytes) {
  if (options.spill == Spill::fail) {
    fail(ErrorCode::out_of_memory, spec.size, " ", name_of(spec.dtype), " elements need ", bytes,
         " bytes, but ", title(), " has ", end - next, " of ", block_, " left");
  }
  const bool held = is_cyclic() && block_ > 0;
  const std::int64_t due = held ? cycle_when_safe() : cycles_ + 1 + static_cast<std::int64_t>(blocks_);
  outside_.push_back({make_memory(bytes), held ? 0 : depth, due, held});
  outside_demand_ += bytes;
  ++spills_;
  if (held && options.spill == Spill::reallocate && !regrow_cycle_ &&
      block_ < sizing::largest_block(options)) {
    regrow_cycle_ = due;
    end = next;
  }
  return outside_.back().memory.start();
}

bool WorkspaceCore::should_grow() const {
  if (block_ > 0) {
    return is_cyclic() ? regrow_cycle_ && cycles_ >= *regrow_cycle_ : options.spill == Spill::reallocate;
  }
  return options.learning == Learning::first_cycle ||
         (options.learning_cycles > 0 && cycles_ >= options.learning_cycles);
}

void WorkspaceCore::begin_cycle() {
  if (regrow_cycle_) {
    end = next;
    return;
  }
  if (next == memory_.start() + (block_ * blocks_)) cycle_start_ = next = memory_.start();
  if (host_runs_ahead() && block_ > 0) block_done_[(next - memory_.start()) / block_].wait();
  end = next + block_;
}

void WorkspaceCore::end_cycle() {
  ++cycles_;
  const bool used_block = std::exchange(block_used_, false);
  if (used_block && host_runs_ahead()) block_done_[(next - memory_.start()) / block_].record(stream);
  if (used_block && is_cyclic()) cycle_start_ = next += block_;
  free_outside(0);
  for (Outside& outside : outside_) outside.depth = 0;
  if (wanted_ <= block_ || !should_grow()) return;
  try {
    grow();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    // Requests go on spilling, and one that finds no memory then fails by itself.
    ++failed_growths_;
  }
}

void WorkspaceCore::free_outside(std::size_t from_depth) {
  const auto is_due = [&](const Outside& outside) {
    if (is_cyclic() && from_depth == 0) return cycles_ >= outside.due_cycle;
    return outside.depth >= from_depth;
  };
  if (std::ranges::none_of(outside_, is_due)) return;
  synchronize(device, depth_ == 0 ? stream : marks_[depth_ - 1].stream);
  std::erase_if(outside_, is_due);
}

void WorkspaceCore::grow() {
  regrow_cycle_.reset();
  const std::size_t before = block_;
  const std::size_t block = sizing::learned_block(options, before, std::exchange(wanted_, 0));
  if (block == before) return;
  synchronize(device, stream);
  adopt({});  // So that the old and the new memory need not fit side by side.
  try {
    adopt(make_memory(block * blocks_));
  } catch (const Error&) {
    adopt(make_memory(before * blocks_));
    throw;
  }
}

void WorkspaceCore::adopt(Memory memory) {
  memory_ = std::move(memory);
  block_ = memory_.bytes() / blocks_ / Buffer::alignment * Buffer::alignment;
  cycle_start_ = end = next = memory_.start();
}

}  // namespace gradwire::detail
