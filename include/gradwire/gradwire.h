/* The C interface of gradwire, in libgradwire.so. It is C99, and no exception crosses it.
 *
 * A struct that begins with `size` can grow. Zero it, and set `size` to its sizeof. A field that is added
 * later has zero as its default, so old programs work with a new library. A new program works with an old
 * library until it sets an option that the library lacks, which is an error. */
#ifndef GRADWIRE_GRADWIRE_H
#define GRADWIRE_GRADWIRE_H

#include <stdint.h> /* NOLINT(modernize-deprecated-headers): this is C. */

#ifdef __cplusplus
extern "C" {
#endif

/* What a call returns. gradwire_last_error has the cause. */
typedef int32_t gradwire_status;
enum {
  GRADWIRE_OK = 0,
  GRADWIRE_ERROR_INVALID_ARGUMENT = 1, /* The call was refused, and changed nothing. */
  GRADWIRE_ERROR_UNAVAILABLE = 2,      /* A device or component is missing from this build or machine. */
  GRADWIRE_ERROR_OUT_OF_MEMORY = 3,
  GRADWIRE_ERROR_DEVICE = 4,      /* CUDA failed. */
  GRADWIRE_ERROR_TRANSPORT = 5,   /* A transport or a peer failed. */
  GRADWIRE_ERROR_TIMEOUT = 6,     /* A wait passed its deadline. */
  GRADWIRE_ERROR_MISMATCH = 7,    /* Ranks disagree on layout, settings or step. */
  GRADWIRE_ERROR_BAD_MESSAGE = 8, /* A message or file is damaged, or of an unknown version. */
  GRADWIRE_ERROR_IO = 9,
  GRADWIRE_ERROR_INTERNAL = 100 /* A fault in gradwire. */
};

/* Why the calling thread's last failed call failed, in at most 1023 bytes; "" if none has. Never null.
 * The thread's next failure overwrites the text. */
const char* gradwire_last_error(void);

typedef int32_t gradwire_dtype;
enum { GRADWIRE_FLOAT32 = 0, GRADWIRE_FLOAT16 = 1, GRADWIRE_BFLOAT16 = 2 };

enum { GRADWIRE_CPU = 0, GRADWIRE_CUDA = 1 };
typedef struct gradwire_device {
  int32_t kind;  /* GRADWIRE_CPU or GRADWIRE_CUDA. */
  int32_t index; /* Of the GPU; 0 for the CPU. */
} gradwire_device;

/* A borrowed cudaStream_t. Null is CUDA's default stream. The CPU ignores it. */
typedef void* gradwire_stream;

typedef struct gradwire_tensor_spec {
  const char* name; /* Unique among the tensors of a codec, which copies it. */
  int64_t elements;
  gradwire_dtype dtype; /* Of its gradient. */
} gradwire_tensor_spec;

/* Contiguous elements on the codec's device, aligned as their type is. The caller owns them. */
typedef struct gradwire_view {
  void* data;
  int64_t elements;
  gradwire_dtype dtype;
} gradwire_view;

typedef struct gradwire_codec_options {
  uint64_t size;
  double bits;      /* The budget per element, from 0.02 to 8, headers and padding included. */
  int32_t no_guard; /* Non-zero: never clip a residual that a spike or a fall in scale left far too large. */
  int32_t threads;  /* On the CPU. 0 is OpenMP's default. */
} gradwire_codec_options;

/* Totals since creation, except residual_norm. */
typedef struct gradwire_codec_stats {
  uint64_t size;
  int64_t steps;          /* Calls of encode. */
  int64_t skipped_steps;  /* Calls of decode that gave NaN because a gradient was not finite. */
  int64_t deferred_tiles; /* Tiles that did not fit, and waited in the residual. */
  int64_t guard_clips;    /* Times that the guard acted on a segment. */
  double density;         /* The share of elements sent. */
  double slot_fill;       /* The share of the slots' room for tiles that was used. */
  double dropped_norm;    /* Root of the sum of squares of all that the guard dropped. */
  double residual_norm;   /* L2 norm of the residuals now. */
} gradwire_codec_stats;

/* One rank's encoder and decoder for a list of tensors. It owns their float32 residuals.
 * Encoding and decoding are ordered by their stream, never wait for the GPU, allocate nothing, and can be
 * captured in a CUDA graph. Calls on one codec must not overlap. Messages lie on the codec's device, aligned
 * to 16 bytes. */
typedef struct gradwire_codec gradwire_codec;

/* Null options mean 1 bit an element and the defaults. On failure *codec is null. */
gradwire_status gradwire_codec_create(gradwire_device device, const gradwire_tensor_spec* tensors,
                                      int64_t count, const gradwire_codec_options* options,
                                      gradwire_codec** codec);

/* Accepts null. It may wait for the GPU. */
void gradwire_codec_destroy(gradwire_codec* codec);

/* The size of every message: a multiple of 16 that follows from the lengths and the budget alone. */
gradwire_status gradwire_codec_message_bytes(const gradwire_codec* codec, int64_t* bytes);

/* Adds the gradients, one per tensor and only read, to the residuals, and moves what the budget allows from
 * there into the message. An inf or NaN is left out, and marks the message as not finite. */
gradwire_status gradwire_codec_encode(gradwire_codec* codec, const gradwire_view* gradients, int64_t count,
                                      void* message, int64_t bytes, gradwire_stream stream);

/* Sets the results, one per tensor and of any type, to `scale` times the sum of the messages, which lie end
 * to end and have `bytes` in all. All results are NaN if a message is marked as not finite, or if the
 * messages disagree on version, layout or step. A disagreement is an error: of this call on the CPU, and on a
 * GPU of the first encode, decode or get_stats that finds the work finished. */
gradwire_status gradwire_codec_decode(gradwire_codec* codec, const void* messages, int64_t bytes,
                                      const gradwire_view* results, int64_t count, float scale,
                                      gradwire_stream stream);

/* Waits for `stream`. Fills stats->size bytes; fields that this library lacks become zero. */
gradwire_status gradwire_codec_get_stats(gradwire_codec* codec, gradwire_codec_stats* stats,
                                         gradwire_stream stream);

#ifdef __cplusplus
}
#endif

#endif /* GRADWIRE_GRADWIRE_H */
