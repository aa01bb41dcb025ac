/* Three ranks, one on each thread, fit weights by gradient descent and share gradients at 1 bit an element.
 * Each rank pulls towards a target of its own, so together they must arrive at the mean of the targets.
 *
 *   cc -std=c99 -pthread -Iinclude examples/average.c -Lbuild/lib -lgradwire -lm -o average
 *   LD_LIBRARY_PATH=build/lib ./average */
#include <gradwire/gradwire.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { rank_count = 3, elements = 50000, steps = 100 };

typedef struct {
  int number;
  gradwire_transport* transport;
  float weights[elements];
  float gradient[elements];
  gradwire_sharer_stats stats;
} Rank;

static void check(gradwire_status status) {
  if (status == GRADWIRE_OK) return;
  fprintf(stderr, "gradwire: %s\n", gradwire_last_error());
  _Exit(EXIT_FAILURE);
}

static float mean_target(int element) { return sinf((float)element); }

static float target(int rank, int element) {
  return mean_target(element) + (0.1F * (float)(rank - 1) * cosf(3.0F * (float)element));
}

static void* train(void* argument) {
  Rank* rank = argument;
  const gradwire_tensor_spec tensor = {"weights", elements, GRADWIRE_FLOAT32};
  const gradwire_view view = {rank->gradient, elements, GRADWIRE_FLOAT32};
  const gradwire_codec_options codec = {.size = sizeof codec, .bits = 1.0, .threads = 1};
  const gradwire_sharer_options options = {.size = sizeof options, .codec = &codec};
  gradwire_sharer* sharer = NULL;
  check(gradwire_sharer_create(rank->transport, &tensor, 1, &options, &sharer));

  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < elements; ++i) rank->gradient[i] = rank->weights[i] - target(rank->number, i);
    check(gradwire_sharer_average(sharer, &view, 1, NULL));
    for (int i = 0; i < elements; ++i) rank->weights[i] -= 0.05F * rank->gradient[i];
  }

  rank->stats.size = sizeof rank->stats;
  check(gradwire_sharer_get_stats(sharer, &rank->stats, NULL, NULL));
  gradwire_sharer_destroy(sharer);
  return NULL;
}

int main(void) {
  static Rank ranks[rank_count];
  const gradwire_device cpu = {GRADWIRE_CPU, 0};
  gradwire_transport* transports[rank_count];
  pthread_t threads[rank_count];
  check(gradwire_transport_create_in_process(cpu, rank_count, 60, transports));
  for (int r = 0; r < rank_count; ++r) {
    ranks[r].number = r;
    ranks[r].transport = transports[r];
    if (pthread_create(&threads[r], NULL, train, &ranks[r]) != 0) return EXIT_FAILURE;
  }
  for (int r = 0; r < rank_count; ++r) pthread_join(threads[r], NULL);
  for (int r = 0; r < rank_count; ++r) gradwire_transport_destroy(transports[r]);

  /* Alone, rank 0 would end 0.07 away. */
  double squares = 0;
  for (int i = 0; i < elements; ++i) squares += pow(ranks[0].weights[i] - mean_target(i), 2);
  const double error = sqrt(squares / elements);
  printf("gradwire %s: RMS error %.4f, with %.1f times fewer bytes than float32\n", gradwire_version(), error,
         (double)ranks[0].stats.dense_bytes / (double)ranks[0].stats.bytes_sent);
  return error < 0.02 ? EXIT_SUCCESS : EXIT_FAILURE;
}
