/* The library as a C program sees it: three ranks average a gradient, and nothing goes missing. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gradwire/gradwire.h"

enum { ranks = 3, elements = 100000, steps = 40 };

#define REQUIRE(condition) require(condition, #condition, __LINE__)

static void require(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s is false; last error: %s\n", line, condition, gradwire_last_error());
  exit(EXIT_FAILURE);
}

static float gradient[elements];
static float mean[elements];
static double wanted[elements];
static double delivered[elements];

static void fill_gradient(int rank, int step) {
  for (int i = 0; i < elements; ++i) {
    gradient[i] = (float)(sin(i * 0.37) + sin((double)i * (rank + 2) * (step + 1)));
    wanted[i] += (double)gradient[i] / ranks;
  }
}

int main(void) {
  const gradwire_device cpu = {GRADWIRE_CPU, 0};
  const gradwire_tensor_spec tensor = {"weight", elements, GRADWIRE_FLOAT32};
  const gradwire_view input = {gradient, elements, GRADWIRE_FLOAT32};
  const gradwire_view output = {mean, elements, GRADWIRE_FLOAT32};
  gradwire_codec_options options = {.size = sizeof options, .bits = 9, .threads = 1};
  gradwire_codec* codecs[ranks];

  REQUIRE(gradwire_codec_create(cpu, &tensor, 1, &options, &codecs[0]) == GRADWIRE_ERROR_INVALID_ARGUMENT);
  REQUIRE(strstr(gradwire_last_error(), "bits") != NULL);

  options.bits = 2;
  for (int rank = 0; rank < ranks; ++rank) {
    REQUIRE(gradwire_codec_create(cpu, &tensor, 1, &options, &codecs[rank]) == GRADWIRE_OK);
  }
  int64_t bytes = 0;
  REQUIRE(gradwire_codec_get_message_bytes(codecs[0], &bytes) == GRADWIRE_OK);
  REQUIRE(bytes > 0 && bytes * 8 <= 2 * elements);
  char* messages = malloc((size_t)(ranks * bytes));
  REQUIRE(messages != NULL);

  for (int step = 0; step < steps; ++step) {
    for (int rank = 0; rank < ranks; ++rank) {
      fill_gradient(rank, step);
      char* message = messages + (rank * bytes);
      REQUIRE(gradwire_codec_encode(codecs[rank], &input, 1, message, bytes, NULL) == GRADWIRE_OK);
    }
    REQUIRE(gradwire_codec_decode(codecs[0], messages, ranks * bytes, &output, 1, 1.0F / ranks, NULL) ==
            GRADWIRE_OK);
    for (int i = 0; i < elements; ++i) delivered[i] += mean[i];
  }

  double owed = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    gradwire_codec_stats stats = {.size = sizeof stats};
    REQUIRE(gradwire_codec_get_stats(codecs[rank], &stats, NULL) == GRADWIRE_OK);
    REQUIRE(stats.steps == steps);
    owed += stats.residual_norm / ranks;
    gradwire_codec_destroy(codecs[rank]);
  }
  free(messages);

  double missing = 0;
  double total = 0;
  for (int i = 0; i < elements; ++i) {
    missing = hypot(missing, wanted[i] - delivered[i]);
    total = hypot(total, wanted[i]);
  }
  /* What is missing is the mean of the residuals, whose norm is at most the mean of their norms. */
  REQUIRE(missing <= owed);
  REQUIRE(owed < 0.05 * total);
  return EXIT_SUCCESS;
}
