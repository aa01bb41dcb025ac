#include "share/shaping/passes.hpp"

#include "core/avx2.hpp"
#include "encode/cpu/workers.hpp"
#include "share/shaping/stage.hpp"

namespace gradwire::shaping {
namespace {

/// The same as add_products, in squares of 4 rows and 16 columns that stay in registers.
template <class Sums, class Left, class Right>
GRADWIRE_AVX2 void add_products_with_avx2(Sums& grid, Left left, Right right, int depth, int columns) {
  constexpr int height = 4;
  for (int top = 0; top < patch_rows && depth > 0; top += height) {
    for (int start = 0; start < columns; start += 16) {
      __m256 sums[height][2];
      const auto each_sum = [&](auto body) GRADWIRE_AVX2 {
        for (int row = 0; row < height; ++row) {
          for (int half = 0; half < 2; ++half) body(sums[row][half], top + row, start + (8 * half));
        }
      };
      each_sum([&](__m256& sum, int row, int column)
                   GRADWIRE_AVX2 { sum = avx2::load8(&grid(row, column)); });
      for (int at = 0; at < depth; ++at) {
        each_sum([&](__m256& sum, int row, int column) GRADWIRE_AVX2 {
          sum = _mm256_fmadd_ps(_mm256_set1_ps(left(row, at)), avx2::load8(&right(at, column)), sum);
        });
      }
      each_sum([&](__m256& sum, int row, int column)
                   GRADWIRE_AVX2 { _mm256_storeu_ps(&grid(row, column), sum); });
    }
  }
}

/// The team of the CPU. LaneTeam describes its calls.
template <bool HasAvx2>
struct SerialTeam {
  template <class Body>
  void each(int count, Body body) const {
    for (int index = 0; index < count; ++index) body(index);
  }

  template <int Columns, class Body>
  void each_cell(int rows, Body body) const {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < Columns; ++column) body(row, column);
    }
  }

  template <int Columns, class Body>
  void each_patch(int rows, Body body) const {
    for (int top = 0; top < rows; top += patch_rows) body(Patch<Columns>{top, 0});
  }

  template <class Shared>
  void fetch(Shared& grid, Window<float> window, int rows) const {
    for (int row = 0; row < rows; ++row) {
      const float* from = window.from(row, 0).corner;
      if (window.width == Shared::columns) {
        std::memcpy(&grid(row, 0), from, Shared::columns * sizeof(float));
      } else {
        std::fill_n(std::copy_n(from, window.width, &grid(row, 0)), Shared::columns - window.width, 0.0F);
      }
    }
  }

  void wait() const {}

  template <class Sums, class Left, class Right>
  void multiply_add(Sums& sums, Left left, Right right, int depth, int columns) const {
    if constexpr (HasAvx2) {
      add_products_with_avx2(sums, left, right, depth, columns);
    } else {
      add_products(sums, left, right, depth);
    }
  }

  template <class Term>
  [[nodiscard]] float sum(std::int64_t count, Term term) const {
    float lanes[team_lanes]{};
    for (std::int64_t first = 0; first < count; first += team_lanes) {
      const int used = part_of(count, first, team_lanes);
      for (int lane = 0; lane < used; ++lane) lanes[lane] += term(first + lane);
    }
    return sum_of_lanes(lanes);
  }
};

template <bool HasAvx2, class Kind>
void do_job(const Kind& pass, Job job) {
  typename Kind::Scratch
      scratch;  // NOLINT(cppcoreguidelines-pro-type-member-init): a pass clears what it reads.
  pass(SerialTeam<HasAvx2>{}, scratch, job);
}

/// Inlining compiles the whole pass for these instructions.
template <class Kind>
GRADWIRE_AVX2 __attribute__((flatten)) void do_job_with_avx2(const Kind& pass, Job job) {
  do_job<true>(pass, job);
}

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(int threads) : threads_(threads) {}

  void run(const Pass& pass, std::span<const Job> jobs, Stream /*stream*/) const override {
    constexpr int min_jobs_per_worker = 16;
    const int workers = worker_count(threads_, std::ssize(jobs), min_jobs_per_worker);
    for_each_item(workers, static_cast<int>(jobs.size()), [&](int index, int /*worker*/) {
      std::visit(
          [&](const auto& chosen) {
            has_avx2_ ? do_job_with_avx2(chosen, jobs[index]) : do_job<false>(chosen, jobs[index]);
          },
          pass);
    });
  }

 private:
  int threads_;
  bool has_avx2_ = best_simd() == Simd::avx2;
};

}  // namespace

std::shared_ptr<const Runner> make_runner(Device device, int threads) {
  return device.is_cuda() ? make_cuda_runner(device) : std::make_shared<CpuRunner>(threads);
}

}  // namespace gradwire::shaping
