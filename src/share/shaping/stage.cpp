#include "share/shaping/stage.hpp"

#include <algorithm>
#include <utility>

#include "core/divide.hpp"
#include "memory/records.hpp"
#include "share/shaping/passes.hpp"

namespace gradwire::shaping {
namespace {

/// Cuts an axis's lines into parts that are short enough for a tensor to fill a large GPU with jobs. It
/// follows from the geometry alone, since it decides the order of the sums.
void cut_into_parts(Lines& lines, std::int64_t across) {
  constexpr std::int64_t wanted_jobs = 128;
  constexpr std::int64_t shortest = 512;
  constexpr std::int64_t longest = 2048;
  const std::int64_t wanted = across * divide_up(lines.count, tile_lines) / wanted_jobs;
  const std::int64_t parts = divide_up(across, std::clamp(wanted, shortest, longest));
  lines.part_elements = static_cast<int>(round_up(divide_up(across, parts), tile_lines));
  lines.parts = static_cast<int>(divide_up(across, lines.part_elements));
}

/// Hands out aligned arrays from a Stage's memory. Without memory it only counts.
struct Arena {
  float* memory = nullptr;
  std::int64_t used = 0;

  template <class T>
  T* take(std::int64_t count) {
    const std::int64_t floats = round_up(count * std::int64_t{sizeof(T)}, 128) / std::int64_t{sizeof(float)};
    const std::int64_t first = std::exchange(used, used + floats);
    return memory != nullptr ? reinterpret_cast<T*>(memory + first) : nullptr;
  }
};

/// Completes the member's matrix with the fields that last for a step. Its side comes first in the arena.
Matrix placed(const Member& member, Arena& arena) {
  const Geometry& geometry = member.geometry;
  Matrix matrix = member.matrix;
  auto* side = arena.take<float>(geometry.side_elements());
  matrix.unit = geometry.has_side() ? side : nullptr;
  std::int64_t coefficients =
      geometry.side_elements() - geometry.coefficients(row_axis) - geometry.coefficients(column_axis);
  std::int64_t wishes = coefficients - geometry.axes[row_axis].scales - geometry.axes[column_axis].scales;
  float* pulls = member.side_residual;
  for (const int axis : {row_axis, column_axis}) {
    Lines& lines = matrix.axes[axis];
    if (lines.count == 0) continue;
    cut_into_parts(lines, std::max<std::int64_t>(geometry.axes[1 - axis].lines, 1));
    lines.energies = arena.take<Energies>(lines.parts * lines.count);
    lines.sums = arena.take<ChunkSums>(lines.chunks());
    lines.summary = arena.take<AxisSummary>(1);
    lines.later_parts = arena.take<float>(
        (lines.parts - 1) * std::max(geometry.coefficients(axis), geometry.axes[axis].entries()));
    lines.squares = arena.take<float>(lines.directions > 0 ? lines.chunks() * square_side * square_side : 0);
    if (matrix.unit == nullptr) continue;
    lines.wishes = side + std::exchange(wishes, wishes + lines.count);
    lines.errors = member.side_residual + coefficients;
    lines.coefficients = side + std::exchange(coefficients, coefficients + geometry.coefficients(axis));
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

std::int64_t pooled_elements(const Geometry& geometry) {
  Member member{geometry};
  for (const int axis : {row_axis, column_axis})
    member.matrix.axes[axis] = {.count = geometry.axes[axis].lines,
                                .directions = geometry.axes[axis].directions};
  Arena counter;
  placed(member, counter);
  return counter.used;
}

Stage::Stage(ScratchPool& pool, std::shared_ptr<const Runner> runner, std::span<const Member> members,
             StepStatus* status)
    : runner_(std::move(runner)), views_(members.size()) {
  const Device device = pool.device();
  std::int64_t floats = 0;
  for (const Member& member : members) floats += pooled_elements(member.geometry);
  floats_ = pool.floats(floats);
  Arena arena{records_in<float>(*floats_)};

  std::vector<Matrix> matrices;
  std::vector<Job> lines;
  std::vector<Job> chunks;
  std::vector<Job> sides;
  std::vector<Job> tiles;
  std::vector<Job> axes;
  for (const Member& member : members) {
    const Geometry& geometry = member.geometry;
    const auto index = static_cast<int>(matrices.size());
    views_.push_back(floats_->view().slice(arena.used, geometry.side_elements()));
    const Matrix& matrix = matrices.emplace_back(placed(member, arena));

    const int lines_per_job = geometry.is_matrix() ? tile_lines : 1;
    const auto blocks = [&](int axis) { return divide_up(geometry.axes[axis].lines, lines_per_job); };
    // The jobs with the longer parts go first, so that few jobs are left to run at the end.
    const int first = matrix.axes[column_axis].part_elements > matrix.axes[row_axis].part_elements ? 1 : 0;
    for (const int axis : {first, 1 - first}) {
      add_jobs(lines, index, axis, blocks(axis), matrix.axes[axis].parts);
      add_jobs(chunks, index, axis, matrix.axes[axis].chunks(), 1);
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
  chunk_jobs_ = place_records(chunks, device);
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
  run(JoinSide{step_}, chunk_jobs_, stream);
  run(PlanSide{step_}, side_jobs_, stream);
  run(WriteSide{step_}, chunk_jobs_, stream);
  run(Subtract{step_}, tile_jobs_, stream);
  return views_;
}

void Stage::restore(Stream stream) const { run(Restore{step_}, tile_jobs_, stream); }

void Stage::join(Stream stream) const {
  restore(stream);
  run(Project<true>{step_}, line_jobs_, stream);
  run(JoinLessons{step_}, chunk_jobs_, stream);
  run(Learn{step_}, axis_jobs_, stream);
  run(Turn{step_}, chunk_jobs_, stream);
}

template <class Kind>
void Stage::run(const Kind& pass, const Buffer& jobs, Stream stream) const {
  runner_->run(pass, {records_in<Job>(jobs), jobs.view().bytes() / sizeof(Job)}, stream);
}

}  // namespace gradwire::shaping
