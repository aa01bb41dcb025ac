#include "share/shaping/stage.hpp"

#include <algorithm>
#include <utility>

#include "core/divide.hpp"
#include "memory/records.hpp"
#include "share/shaping/passes.hpp"

namespace gradwire::shaping {
namespace {

int parts_of(const Geometry& geometry, int axis) {
  if (!geometry.is_matrix()) return axis == row_axis ? 1 : 0;
  return static_cast<int>(divide_up(geometry.axes[1 - axis].lines, part_elements));
}

std::int64_t energy_floats(const Geometry& geometry, int axis) {
  return parts_of(geometry, axis) * geometry.axes[axis].lines *
         std::int64_t{sizeof(Energies) / sizeof(float)};
}

std::int64_t later_floats(const Geometry& geometry, int axis) {
  return std::max(parts_of(geometry, axis) - 1, 0) *
         std::max(geometry.coefficients(axis), geometry.axes[axis].entries());
}

/// A tensor's share of a Stage's memory. Its side comes first, and is aligned.
std::int64_t floats_of(const Geometry& geometry) {
  std::int64_t floats = geometry.side_elements();
  for (const int axis : {row_axis, column_axis})
    floats += energy_floats(geometry, axis) + later_floats(geometry, axis);
  return round_up(floats, 32);
}

/// Completes the member's matrix with the fields that last for a step.
Matrix placed(const Member& member, float* side) {
  const Geometry& geometry = member.geometry;
  Matrix matrix = member.matrix;
  matrix.unit = geometry.has_side() ? side : nullptr;
  std::int64_t in_side = 1;
  float* pulls = member.side_residual;
  float* rest = side + geometry.side_elements();
  for (const int axis : {row_axis, column_axis}) {
    Lines& lines = matrix.axes[axis];
    lines.parts = parts_of(geometry, axis);
    lines.energies = reinterpret_cast<Energies*>(std::exchange(rest, rest + energy_floats(geometry, axis)));
    lines.later_parts = std::exchange(rest, rest + later_floats(geometry, axis));
    if (lines.scales == nullptr) continue;
    lines.wishes = side + std::exchange(in_side, in_side + lines.count);
    lines.errors = member.side_residual + in_side;
    lines.coefficients = side + std::exchange(in_side, in_side + geometry.coefficients(axis));
    lines.pulls = std::exchange(pulls, pulls + geometry.axes[axis].entries());
  }
  return matrix;
}

void add_jobs(std::vector<Job>& jobs, int matrix, int axis, std::int64_t blocks, std::int64_t parts) {
  for (int block = 0; block < blocks; ++block) {
    for (int part = 0; part < parts; ++part) jobs.push_back({matrix, axis, block, part});
  }
}

}  // namespace

std::int64_t scratch_elements(const Geometry& geometry) {
  const std::int64_t pulls = geometry.axes[row_axis].entries() + geometry.axes[column_axis].entries();
  return round_up(std::max(geometry.side_elements(), pulls), 32);
}

Stage::Stage(Device device, std::shared_ptr<const Runner> runner, std::span<const Member> members,
             StepStatus* status)
    : runner_(std::move(runner)), views_(members.size()) {
  std::int64_t floats = 0;
  for (const Member& member : members) floats += floats_of(member.geometry);
  floats_ = Buffer::zeros(device, DType::float32, floats);

  std::vector<Matrix> matrices;
  std::vector<Job> lines;
  std::vector<Job> sides;
  std::vector<Job> tiles;
  std::vector<Job> axes;
  std::int64_t first = 0;
  for (const Member& member : members) {
    const Geometry& geometry = member.geometry;
    const auto index = static_cast<int>(matrices.size());
    views_.push_back(floats_.view().slice(first, geometry.side_elements()));
    matrices.push_back(placed(member, records_in<float>(floats_) + first));
    first += floats_of(geometry);

    const int lines_per_job = geometry.is_matrix() ? tile_lines : 1;
    const auto blocks = [&](int axis) { return divide_up(geometry.axes[axis].lines, lines_per_job); };
    for (const int axis : {row_axis, column_axis}) {
      add_jobs(lines, index, axis, blocks(axis), parts_of(geometry, axis));
      if (blocks(axis) > 0) axes.push_back({index, axis});
    }
    if (!geometry.has_side()) continue;
    sides.push_back({index});
    add_jobs(tiles, index, row_axis, blocks(row_axis), std::max<std::int64_t>(blocks(column_axis), 1));
  }
  matrices_ = place_records(matrices, device);
  step_ = {records_in<Matrix>(matrices_), status};
  one_job_ = place_records(std::vector<Job>(1), device);
  line_jobs_ = place_records(lines, device);
  side_jobs_ = place_records(sides, device);
  tile_jobs_ = place_records(tiles, device);
  axis_jobs_ = place_records(axes, device);
}

std::span<const View> Stage::split(std::span<const View> gradients, Stream stream) {
  std::ranges::copy(gradients, views_.begin());
  for (int first = 0; first < std::ssize(gradients); first += Begin::max_tensors) {
    Begin begin{step_, first, part_of(std::ssize(gradients), first, Begin::max_tensors)};
    for (int index = 0; index < begin.count; ++index) begin.addresses[index] = gradients[first + index].data;
    run(begin, one_job_, stream);
  }
  run(Project<false>{step_}, line_jobs_, stream);
  run(FillSide{step_}, side_jobs_, stream);
  run(Subtract{step_}, tile_jobs_, stream);
  return views_;
}

void Stage::join(Stream stream) const {
  run(Restore{step_}, tile_jobs_, stream);
  run(Project<true>{step_}, line_jobs_, stream);
  run(Learn{step_}, axis_jobs_, stream);
}

template <class Kind>
void Stage::run(const Kind& pass, const Buffer& jobs, Stream stream) const {
  runner_->run(pass, {records_in<Job>(jobs), jobs.view().bytes() / sizeof(Job)}, stream);
}

}  // namespace gradwire::shaping
