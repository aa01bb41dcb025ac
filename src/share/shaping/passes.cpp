#include "share/shaping/passes.hpp"

#include "core/avx2.hpp"
#include "encode/cpu/workers.hpp"
#include "share/shaping/stage.hpp"

namespace gradwire::shaping {
namespace {

__attribute__((noinline)) void add_plainly(const Product& product) {
  for (int top = 0; top < product.rows; top += Product::height) {
    for (int start = 0; start < product.columns; start += 4) product.add_square(top, start);
  }
}

GRADWIRE_AVX2 __attribute__((noinline)) void add_with_avx2(const Product& given) {
  const Product product = given;  // No store can alias a copy.
  for (int top = 0; top < product.rows; top += Product::height) {
    for (int start = 0; start < product.columns; start += 16) {
      __m256 sums[Product::height][2];
      const auto each_sum = [&](auto body) GRADWIRE_AVX2 {
        for (int row = 0; row < Product::height; ++row) {
          for (int half = 0; half < 2; ++half) body(sums[row][half], top + row, start + (8 * half));
        }
      };
      each_sum([&](__m256& sum, int row, int column)
                   GRADWIRE_AVX2 { sum = avx2::load8(&product.out(row, 0) + column); });
      for (int at = 0; at < product.depth; ++at) {
        each_sum([&](__m256& sum, int row, int column) GRADWIRE_AVX2 {
          sum = _mm256_fmadd_ps(_mm256_set1_ps(product.left(row, at)),
                                avx2::load8(&product.right(at, 0) + column), sum);
        });
      }
      each_sum([&](__m256& sum, int row, int column)
                   GRADWIRE_AVX2 { _mm256_storeu_ps(&product.out(row, 0) + column, sum); });
    }
  }
}

/// The team of the CPU. Its loops are written so that the compiler vectorises them.
struct SerialTeam {
  void (*add)(const Product&);

  template <class Body>
  void each(std::int64_t count, Body body) const {
    for (std::int64_t index = 0; index < count; ++index) body(index);
  }

  template <int Columns, class Load, class Store>
  void map(int rows, int columns, Load load, Store store) const {
    for (int row = 0; row < rows; ++row) {
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int column = 0; column < columns; ++column) store(row, column, load(row, column));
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

template <class Kind>
void do_job(const Kind& pass, Job job, SerialTeam team) {
  typename Kind::Scratch
      scratch;  // NOLINT(cppcoreguidelines-pro-type-member-init): a pass clears what it reads.
  pass(team, scratch, job);
}

/// Inlining compiles the whole pass for these instructions.
template <class Kind>
GRADWIRE_AVX2 __attribute__((flatten)) void do_job_with_avx2(const Kind& pass, Job job) {
  do_job(pass, job, {add_with_avx2});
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
            has_avx2_ ? do_job_with_avx2(chosen, jobs[index]) : do_job(chosen, jobs[index], {add_plainly});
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
