/* A program that uses what gradwire 0.2.0 added, which every later version must build and pass unchanged. */
#include <gradwire/gradwire.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { ranks = 3, rows = 150, columns = 200, elements = rows * columns, steps = 4, discarded = 1 };

typedef struct {
  int number;
  gradwire_transport* first;
  gradwire_transport* second;
  float gradient[elements];
  double delivered[elements];
  float residual[elements];
} Rank;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "wrong: %s (%s)\n", what, gradwire_last_error());
  _Exit(EXIT_FAILURE);
}

#define REQUIRE(condition) require(condition, #condition)
#define CALL(call) require((call) == GRADWIRE_OK, #call)

static float gradient_of(int rank, int step, int element) {
  return sinf((float)element * (float)(1 + rank + (ranks * step)));
}

static void take_step(Rank* rank, gradwire_sharer* sharer, gradwire_bucket* bucket, int step) {
  const gradwire_view view = {rank->gradient, elements, GRADWIRE_FLOAT32};
  for (int i = 0; i < elements; ++i) rank->gradient[i] = gradient_of(rank->number, step, i);
  CALL(gradwire_sharer_start(sharer, bucket, &view, 1, NULL));
  CALL(gradwire_sharer_collect(sharer, NULL));
  for (int i = 0; i < elements && step != discarded; ++i) rank->delivered[i] += rank->gradient[i];
  CALL(gradwire_sharer_wait(sharer, NULL));
  const float one = 1;
  if (step == discarded) {
    CALL(gradwire_sharer_applied_value(sharer, 0, NULL));
  } else {
    CALL(gradwire_sharer_applied(sharer, &one, 1, NULL));
  }
  CALL(gradwire_sharer_synchronize(sharer, NULL));
}

static void check_reports(gradwire_sharer* sharer) {
  gradwire_route route = {.size = sizeof route};
  gradwire_budget budget = {.size = sizeof budget};
  gradwire_health total = {.size = sizeof total};
  gradwire_health own;
  gradwire_sharer_stats stats = {.size = sizeof stats};
  double bits = 0;
  float usual = 0;
  CALL(gradwire_sharer_get_route(sharer, &route));
  CALL(gradwire_sharer_get_budget(sharer, &budget, &bits, 1));
  CALL(gradwire_sharer_get_health(sharer, &total, &own, 1, NULL));
  CALL(gradwire_sharer_get_stats(sharer, &stats, NULL, NULL));
  CALL(gradwire_sharer_get_usual_factors(sharer, &usual, 1, NULL));
  REQUIRE(route.shaped && budget.bits == 2 && bits == 2 && !budget.automatic && usual == 1);
  REQUIRE(fabs((own.gradient_norm / sqrt(elements / 2.0)) - 1) < 0.02 && total.residual_steps > 0);
  REQUIRE(stats.dense_own_type_bytes == stats.dense_bytes);

  float wanted[elements];
  float copied[elements];
  const gradwire_view target = {.data = copied, .elements = elements};
  CALL(gradwire_sharer_read(sharer, GRADWIRE_RESIDUAL, 0, wanted, elements, NULL));
  CALL(gradwire_sharer_copy_residuals(sharer, &target, 1, NULL));
  for (int index = 0; index < elements; ++index) REQUIRE(copied[index] == wanted[index]);
}

static void* run_rank(void* argument) {
  Rank* rank = argument;
  const int64_t sizes[] = {rows, columns};
  const int64_t index = 0;
  const gradwire_shape shape = {sizes, 2};
  const gradwire_tensor_spec tensor = {"weights", elements, GRADWIRE_FLOAT32};
  const gradwire_codec_options codec = {.size = sizeof codec, .bits = GRADWIRE_BITS_AUTO, .threads = 1};
  const gradwire_sharer_options options = {.size = sizeof options,
                                           .codec = &codec,
                                           .exchange = GRADWIRE_EXCHANGE_GATHER,
                                           .shapes = &shape,
                                           .least_bits = 0.5,
                                           .slack = 0.1,
                                           .no_rebalance = 1,
                                           .pack_residuals = 1};
  gradwire_sharer* sharer = NULL;
  gradwire_bucket* bucket = NULL;
  CALL(gradwire_sharer_create(rank->first, &tensor, 1, &options, &sharer));
  CALL(gradwire_bucket_create(sharer, &index, 1, &bucket));
  CALL(gradwire_sharer_set_bits(sharer, GRADWIRE_BITS_DENSE, NULL, 0, NULL));
  take_step(rank, sharer, bucket, 0);
  CALL(gradwire_sharer_set_bits(sharer, 2, NULL, 0, NULL));
  for (int step = 1; step < steps - 1; ++step) take_step(rank, sharer, bucket, step);

  gradwire_regrouped found = {.size = sizeof found};
  CALL(gradwire_sharer_regroup(sharer, rank->second, 0, &found, NULL));
  REQUIRE(!found.any_behind && !found.fresh && found.lost == 0);
  take_step(rank, sharer, bucket, steps - 1);
  check_reports(sharer);
  CALL(gradwire_sharer_read(sharer, GRADWIRE_RESIDUAL, 0, rank->residual, elements, NULL));
  gradwire_bucket_destroy(bucket);
  gradwire_sharer_destroy(sharer);
  return NULL;
}

static void check_the_law(const Rank* all) {
  for (int i = 0; i < elements; ++i) {
    double lost = -all[0].delivered[i];
    for (int r = 0; r < ranks; ++r) {
      REQUIRE(all[r].delivered[i] == all[0].delivered[i] && fabsf(all[r].residual[i]) < 3);
      for (int step = 0; step < steps; ++step) {
        if (step != discarded) lost += gradient_of(r, step, i) / (double)ranks;
      }
      lost -= all[r].residual[i] / (double)ranks;
    }
    REQUIRE(fabs(lost) < 1e-3);
  }
}

int main(void) {
  static Rank all[ranks];
  const gradwire_device cpu = {GRADWIRE_CPU, 0};
  gradwire_transport* first[ranks];
  gradwire_transport* second[ranks];
  pthread_t threads[ranks];
  CALL(gradwire_transport_create_in_process(cpu, ranks, 60, first));
  CALL(gradwire_transport_create_in_process(cpu, ranks, 60, second));
  for (int r = 0; r < ranks; ++r) {
    all[r].number = r;
    all[r].first = first[r];
    all[r].second = second[ranks - 1 - r];
    REQUIRE(pthread_create(&threads[r], NULL, run_rank, &all[r]) == 0);
  }
  for (int r = 0; r < ranks; ++r) pthread_join(threads[r], NULL);
  for (int r = 0; r < ranks; ++r) {
    gradwire_transport_destroy(first[r]);
    gradwire_transport_destroy(second[r]);
  }
  check_the_law(all);
  return EXIT_SUCCESS;
}
