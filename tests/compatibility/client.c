/* A program written against gradwire 0.1.0, which every later version must build and pass unchanged.
 * Usage: client FOLDER, a new folder for a checkpoint. */
#include <gradwire/gradwire.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ranks = 3, elements = 30000, steps = 4 };

typedef struct {
  int number;
  gradwire_transport* transport;
  const char* folder;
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

static const gradwire_device cpu = {GRADWIRE_CPU, 0};
static const gradwire_tensor_spec tensor = {"weights", elements, GRADWIRE_FLOAT32};

static float gradient_of(int rank, int step, int element) {
  return sinf((float)element * (float)(1 + rank + (ranks * step)));
}

static void take_steps(Rank* rank, gradwire_sharer* sharer) {
  const gradwire_view view = {rank->gradient, elements, GRADWIRE_FLOAT32};
  const int64_t index = 0;
  gradwire_bucket* bucket = NULL;
  CALL(gradwire_bucket_create(sharer, &index, 1, &bucket));
  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < elements; ++i) rank->gradient[i] = gradient_of(rank->number, step, i);
    if (step % 2 == 0) {
      CALL(gradwire_sharer_average(sharer, &view, 1, NULL));
    } else {
      CALL(gradwire_sharer_start(sharer, bucket, &view, 1, NULL));
      CALL(gradwire_sharer_wait(sharer, NULL));
    }
    CALL(gradwire_sharer_synchronize(sharer, NULL));
    for (int i = 0; i < elements; ++i) rank->delivered[i] += rank->gradient[i];
  }
  gradwire_bucket_destroy(bucket);
}

static void* run_rank(void* argument) {
  Rank* rank = argument;
  const gradwire_codec_options codec = {.size = sizeof codec, .bits = 2, .no_guard = 1, .threads = 1};
  const gradwire_sharer_options options = {
      .size = sizeof options, .codec = &codec, .exchange = GRADWIRE_EXCHANGE_GATHER, .rollback = 1};
  gradwire_sharer* sharer = NULL;
  CALL(gradwire_sharer_create(rank->transport, &tensor, 1, &options, &sharer));
  take_steps(rank, sharer);

  gradwire_route route = {.size = sizeof route};
  gradwire_sharer_stats stats = {.size = sizeof stats};
  CALL(gradwire_sharer_get_route(sharer, &route));
  CALL(gradwire_sharer_get_stats(sharer, &stats, NULL, NULL));
  REQUIRE(route.exchange == GRADWIRE_EXCHANGE_GATHER && stats.steps == steps);
  REQUIRE(stats.bytes_sent == steps * route.bytes_sent && stats.bytes_sent * 8 < stats.dense_bytes);
  CALL(gradwire_sharer_save(sharer, rank->folder, "mine", 5, NULL));
  gradwire_sharer_destroy(sharer);

  gradwire_resumed resumed = {.size = sizeof resumed};
  CALL(gradwire_sharer_create(rank->transport, &tensor, 1, &options, &sharer));
  CALL(gradwire_sharer_load(sharer, rank->folder, &resumed, NULL));
  REQUIRE(resumed.ranks == ranks && resumed.exact && strcmp(resumed.attachment.data, "mine") == 0);
  gradwire_free(resumed.attachment.data);
  CALL(gradwire_sharer_read(sharer, GRADWIRE_RESIDUAL, 0, rank->residual, elements, NULL));
  gradwire_sharer_destroy(sharer);
  return NULL;
}

static void share(const char* folder) {
  static Rank all[ranks];
  gradwire_transport* transports[ranks];
  pthread_t threads[ranks];
  CALL(gradwire_transport_create_in_process(cpu, ranks, 60, transports));
  for (int r = 0; r < ranks; ++r) {
    all[r].number = r;
    all[r].transport = transports[r];
    all[r].folder = folder;
    REQUIRE(pthread_create(&threads[r], NULL, run_rank, &all[r]) == 0);
  }
  for (int r = 0; r < ranks; ++r) pthread_join(threads[r], NULL);
  for (int r = 0; r < ranks; ++r) gradwire_transport_destroy(transports[r]);

  for (int i = 0; i < elements; ++i) {
    double lost = -all[0].delivered[i];
    for (int r = 0; r < ranks; ++r) {
      REQUIRE(all[r].delivered[i] == all[0].delivered[i] && fabsf(all[r].residual[i]) < 2);
      for (int step = 0; step < steps; ++step) lost += gradient_of(r, step, i) / (double)ranks;
      lost -= all[r].residual[i] / (double)ranks;
    }
    REQUIRE(fabs(lost) < 1e-5);
  }
}

static void round_to_quarters(void) {
  static float values[elements];
  const gradwire_view view = {values, elements, GRADWIRE_FLOAT32};
  gradwire_codec_options options = {.size = sizeof options, .bits = 100};
  gradwire_codec* codec = NULL;
  REQUIRE(gradwire_codec_create(cpu, &tensor, 1, &options, &codec) == GRADWIRE_ERROR_INVALID_ARGUMENT);
  REQUIRE(strstr(gradwire_last_error(), "bits") != NULL);

  options.bits = 32;
  options.step_size = 0.25;
  options.rounding = GRADWIRE_ROUNDING_TOWARD_ZERO;
  int64_t bytes = 0;
  CALL(gradwire_codec_create(cpu, &tensor, 1, &options, &codec));
  CALL(gradwire_codec_get_message_bytes(codec, &bytes));
  void* message = malloc((size_t)bytes);
  for (int i = 0; i < elements; ++i) values[i] = gradient_of(0, 0, i);
  CALL(gradwire_codec_encode(codec, &view, 1, message, bytes, NULL));
  CALL(gradwire_codec_decode(codec, message, bytes, &view, 1, 4, NULL));
  for (int i = 0; i < elements; ++i) REQUIRE(values[i] == truncf(4 * gradient_of(0, 0, i)));

  gradwire_codec_stats stats = {.size = sizeof stats};
  CALL(gradwire_codec_get_stats(codec, &stats, NULL));
  REQUIRE(stats.steps == 1 && stats.deferred_tiles == 0 && stats.residual_norm > 0);
  free(message);
  gradwire_codec_destroy(codec);
}

int main(int count, char** words) {
  REQUIRE(count == 2);
  round_to_quarters();
  share(words[1]);
  printf("gradwire %s\n", gradwire_version());
  return EXIT_SUCCESS;
}
