/* The C interface of gradwire, in libgradwire.so. It is C99, and no exception crosses it.
 *
 * A struct that begins with `size` can grow. Zero it, and set `size` to its sizeof. Zero selects every
 * option's default, so old programs work with a new library. A new program works with an old library until it
 * sets an option that the library lacks, which is an error.
 *
 * The C++ headers beside this one say more about each option and call. */
#ifndef GRADWIRE_GRADWIRE_H
#define GRADWIRE_GRADWIRE_H

#include <stdint.h> /* NOLINT(modernize-deprecated-headers): this is C. */

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* The library's version, such as "0.1.0". */
const char* gradwire_version(void);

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
  int32_t index; /* The GPU's number; 0 for the CPU. */
} gradwire_device;

/* A borrowed cudaStream_t. Null is CUDA's default stream. The CPU ignores it. */
typedef void* gradwire_stream;

/* Makes later work on `stream` wait for the work now on `other`. The host does not wait. */
gradwire_status gradwire_stream_wait(gradwire_device device, gradwire_stream stream, gradwire_stream other);

/* Sets *found to the device on which `data` lies, as the GPU `user` sees it. Managed and pinned memory, which
 * that GPU can address, count as its own. */
gradwire_status gradwire_device_of(gradwire_device user, const void* data, gradwire_device* found);

typedef struct gradwire_bytes {
  void* data;
  int64_t bytes;
} gradwire_bytes;

/* Frees data that a call handed to the caller. Accepts null. */
void gradwire_free(void* data);

typedef struct gradwire_tensor_spec {
  const char* name; /* Unique among the tensors of a codec, which copies it. */
  int64_t elements;
  gradwire_dtype dtype; /* Its gradient's type. */
} gradwire_tensor_spec;

/* Contiguous elements on the codec's device, aligned as their type is. The caller owns them.
 * A view that a call writes may overlap no other view or message of that call. */
typedef struct gradwire_view {
  void* data;
  int64_t elements;
  gradwire_dtype dtype;
} gradwire_view;

typedef int32_t gradwire_rounding;
enum { GRADWIRE_ROUNDING_NEAREST = 0, GRADWIRE_ROUNDING_TOWARD_ZERO = 1 };

typedef struct gradwire_codec_options {
  uint64_t size;
  double bits;      /* The budget per element, from 0.02 to 8, headers and padding included. 0 is 1. */
  int32_t no_guard; /* Non-zero overrides `guard`. */
  int32_t threads;  /* On the CPU. 0 is OpenMP's default. */
  gradwire_rounding rounding; /* Toward zero, with decay, suits optimizer updates. */
  int32_t track_dropped;      /* Non-zero: keep the sum of what is dropped, at 4 bytes an element. */
  const double* decay; /* The share of the residual that each step carries over, from 0 to 1. Null is 1. */
  double step_size;    /* A fixed step size, with which bits may be up to 32. 0 chooses one that fits. */
  int64_t guard;       /* Non-zero: clip a residual that a spike or a fall in scale left far too large. */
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
  double dropped_norm;    /* Root of the sum of squares of all that decay and clips dropped. */
  double residual_norm;   /* L2 norm of the residuals now. */
} gradwire_codec_stats;

/* One rank's encoder and decoder for a list of tensors. It owns their float32 residuals.
 * Encoding and decoding are ordered by their stream, never wait for the GPU, allocate nothing, and can be
 * captured in a CUDA graph. Calls on one codec must not overlap. Messages lie on the codec's device, aligned
 * to 16 bytes. */
typedef struct gradwire_codec gradwire_codec;

/* Null options mean the defaults. On failure *codec is null. */
gradwire_status gradwire_codec_create(gradwire_device device, const gradwire_tensor_spec* tensors,
                                      int64_t count, const gradwire_codec_options* options,
                                      gradwire_codec** codec);

/* Accepts null. It may wait for the GPU. */
void gradwire_codec_destroy(gradwire_codec* codec);

/* The size of every message: a multiple of 16 that follows from the lengths and the budget alone. */
gradwire_status gradwire_codec_get_message_bytes(const gradwire_codec* codec, int64_t* bytes);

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

/* What a rank keeps for each tensor: its residual, or the sum of what it dropped (see track_dropped).
 */
typedef int32_t gradwire_account;
enum { GRADWIRE_RESIDUAL = 0, GRADWIRE_DROPPED = 1 };

/* Waits for `stream`, and copies an account of the tensor with this index to host memory. */
gradwire_status gradwire_codec_read(gradwire_codec* codec, gradwire_account account, int64_t tensor,
                                    float* values, int64_t elements, gradwire_stream stream);

/* One rank's connection to the others. One thread uses it at a time. After a failure of a collective, every
 * later one fails. `timeout` is the deadline of each wait, in seconds; 0 is 600. */
typedef struct gradwire_transport gradwire_transport;

/* Fills transports[0] to transports[ranks - 1], one for each thread of this process. `ranks` is at most
 * 65,536. */
gradwire_status gradwire_transport_create_in_process(gradwire_device device, int32_t ranks, double timeout,
                                                     gradwire_transport** transports);

/* Collectives that the caller runs. Each returns GRADWIRE_OK, GRADWIRE_ERROR_TIMEOUT, or any other value for
 * another failure. It must return, so its own waits need a deadline. Unless it is queued, it must then be
 * done with the buffers, also after a failure. With one rank none is called.
 * Only all_to_all is required: it stands in for each one that is null. */
typedef struct gradwire_collectives {
  uint64_t size;
  void* context; /* Passed to each function. */
  int32_t rank;
  int32_t ranks;
  /* Sends sent[r] to rank r, and fills received[r] from it. The two ends agree on each size, which may be 0,
   * as it is for this rank. Sent ranges may overlap each other. */
  gradwire_status (*all_to_all)(void* context, const gradwire_bytes* sent, const gradwire_bytes* received,
                                gradwire_stream stream);
  /* In place. `data` has an equal part for each rank, and `bytes` in all. */
  gradwire_status (*all_gather)(void* context, void* data, int64_t bytes, gradwire_stream stream);
  /* Sums in place. All ranks must get the same bits. */
  gradwire_status (*all_reduce)(void* context, float* data, int64_t elements, gradwire_stream stream);
  /* Like all_gather, for host memory whatever the device is, and complete on return. */
  gradwire_status (*all_gather_host)(void* context, void* data, int64_t bytes);
  /* Why the last call failed, for gradwire_last_error. May be null, or return null. */
  const char* (*last_error)(void* context);
  /* Non-zero: they only queue work on `stream`, and are called from the thread that calls the sharer.
   * Zero: they block. They find `stream` idle, and between start and wait are called from another thread. */
  int64_t queued;
  /* Like all_reduce, for the float16 or bfloat16 gradients that travel dense. */
  gradwire_status (*all_reduce_16)(void* context, void* data, int64_t elements, gradwire_dtype dtype,
                                   gradwire_stream stream);
} gradwire_collectives;

/* Local. It copies the struct. The context must last as long as the transport and its sharers. */
gradwire_status gradwire_transport_create(gradwire_device device, const gradwire_collectives* collectives,
                                          double timeout, gradwire_transport** transport);

/* For a program that must end in mid-step; any thread may call it. No further callback begins: collectives
 * fail instead. It waits up to a second for one that is running. It leaves in-process transports alone. */
void gradwire_transport_detach(gradwire_transport* transport);

/* Accepts null. Sharers keep their transport alive. */
void gradwire_transport_destroy(gradwire_transport* transport);

typedef int32_t gradwire_exchange;
enum {
  GRADWIRE_EXCHANGE_AUTO = 0, /* Whichever of the next four sends least. */
  GRADWIRE_EXCHANGE_GATHER = 1,
  GRADWIRE_EXCHANGE_SHARDED = 2,
  GRADWIRE_EXCHANGE_TWO_LEVEL = 3,
  GRADWIRE_EXCHANGE_DENSE = 4,
  GRADWIRE_EXCHANGE_REDUCE_SCATTER = 5 /* A rank gets the mean only in its shard of each gradient. */
};

enum { GRADWIRE_ND4J_ADAPTIVE = 0, GRADWIRE_ND4J_FIXED = 1, GRADWIRE_ND4J_TARGET_SPARSITY = 2 };

/* Sharing in ND4J's messages. Zero selects ND4J's default. */
typedef struct gradwire_nd4j_options { /* NOLINT(readability-identifier-naming) */
  uint64_t size;
  int64_t policy;
  double threshold;
  double min_sparsity;
  double max_sparsity;
  double target_sparsity;
  double factor;
  double clip_multiple;
  int32_t clip_period; /* -1 never clips. */
  int32_t sum;         /* Non-zero: give the sum over ranks in place of the mean. */
} gradwire_nd4j_options;

/* A tensor's sizes in the order of memory, slowest first. Their product is its elements. */
typedef struct gradwire_shape {
  const int64_t* sizes;
  int64_t dimensions; /* 0 is a tensor without a shape. */
} gradwire_shape;

/* Two more values for a sharer's bits. With the first, which is infinity, gradients travel unrounded in their
 * own type. With the second the sharer times its first steps, and takes the most bits that cost no time. */
#define GRADWIRE_BITS_DENSE __builtin_huge_val()
#define GRADWIRE_BITS_AUTO (-1.0)

/* All but node, threads, track_dropped and pack_residuals must be the same on all ranks. */
typedef struct gradwire_sharer_options {
  uint64_t size;
  const gradwire_codec_options* codec; /* Null means the defaults. */
  const gradwire_nd4j_options* nd4j;   /* If set, ND4J's codec replaces the native one. */
  /* One float on the device, by which the gradients have been multiplied. Each step reads it there. It turns
   * rollback on. */
  const float* loss_scale;
  const int32_t* node; /* A number that the ranks of one node share. Null groups ranks by host name. */
  gradwire_exchange exchange;
  int32_t rollback; /* Non-zero overrides `no_rollback`. */
  /* Non-zero saves the second residual. A step that is not finite then loses what its messages carried. */
  int64_t no_rollback;
  const gradwire_shape* shapes; /* One for each tensor, or null. The rounding is shaped by them. */
  int64_t no_shaping;           /* Non-zero rounds all elements of a tensor alike. */
  double least_bits;            /* The least that GRADWIRE_BITS_AUTO may take; 0 is 1. */
  double slack;                 /* The share of a step's time that it may spend on more bits; 0 is 0.03. */
  int64_t no_rebalance;         /* Non-zero gives every tensor the same bits. */
  int64_t pack_residuals;       /* Non-zero keeps them in 16 bits, which saves memory with several buckets. */
} gradwire_sharer_options;

/* How a step's gradients travel. */
typedef struct gradwire_route {
  uint64_t size;
  gradwire_exchange exchange;     /* Never auto. */
  gradwire_exchange across_nodes; /* The same, except with two levels. */
  int64_t bytes_sent;             /* In a step of one bucket, by the rank that sends most. */
  int64_t in_node_bytes;
  const char* notice; /* Why two levels are not in use, or "". It lasts until the sharer regroups. */
  int64_t shaped;     /* Non-zero if the rounding is shaped. */
} gradwire_route;

/* The bits in force. It is the same on all ranks. See Budget in sharer.hpp. */
typedef struct gradwire_budget {
  uint64_t size;
  double bits; /* A number, or GRADWIRE_BITS_DENSE. */
  int64_t automatic;
  int64_t measuring;
  int64_t resting;
  const char* reason; /* What was chosen and why, or "". It lasts until a call changes the budget. */
} gradwire_budget;

/* This rank's totals since creation. */
typedef struct gradwire_sharer_stats {
  uint64_t size;
  int64_t steps;
  int64_t bytes_sent;    /* Handed to the transport for peers, headers and padding included. */
  int64_t in_node_bytes; /* The float32 legs of two levels, which bytes_sent leaves out. */
  int64_t dense_bytes;   /* What a float32 ring all-reduce would have sent. */
  double encode_seconds;
  double exchange_seconds;
  double decode_seconds;
  double nd4j_threshold; /* The next step's threshold. */
  int64_t nd4j_bitmap_steps;
  int64_t dense_own_type_bytes; /* Like dense_bytes, for an all-reduce in the gradients' own types. */
} gradwire_sharer_stats;

/* How well results stand in for gradients, as this rank sees it. See TensorHealth in sharer.hpp. */
typedef struct gradwire_health {
  uint64_t size;
  double gradient_norm;  /* Of this rank's own last gradient. */
  double worst_rows;     /* The recent results' energy over the gradients', in the worst rows. */
  double residual_steps; /* The residual's norm over that of a recent gradient. */
} gradwire_health;

/* What load or restore found. */
typedef struct gradwire_resumed {
  uint64_t size;
  int32_t ranks;             /* That saved it; 0 if there was no checkpoint. */
  int32_t exact;             /* If zero, each rank got the mean of the saved residuals. */
  gradwire_bytes attachment; /* What was given to save. Pass its data to gradwire_free. */
} gradwire_resumed;

/* What regroup found. See Regrouped in sharer.hpp. */
typedef struct gradwire_regrouped {
  uint64_t size;
  int64_t steps;      /* The group goes on after so many. */
  int32_t source;     /* A rank that has had the results of all those steps. */
  int32_t behind;     /* Non-zero: this rank must take its model from `source`. */
  int32_t any_behind; /* Non-zero: some rank must. */
  int32_t fresh;      /* Non-zero: this rank's residuals start from zero. */
  int64_t lost;       /* How many ranks of the source's last group have not brought their residuals. */
} gradwire_regrouped;

/* Averages gradients over the ranks of a transport, on its device. What a step does not deliver stays in this
 * rank's residual, and a later step delivers it. Calls on one sharer must not overlap. All ranks make the
 * collective calls, in the same order. Unless a call says otherwise, a bad argument fails only its own rank,
 * and the others wait for it to call again. */
typedef struct gradwire_sharer gradwire_sharer;

/* Tensors that travel together, and the memory for their messages. */
typedef struct gradwire_bucket gradwire_bucket;

/* Collective. If ranks differ in tensors or options, or one has bad ones, it fails on all. Null options mean
 * the defaults. On failure *sharer is null. */
gradwire_status gradwire_sharer_create(gradwire_transport* transport, const gradwire_tensor_spec* tensors,
                                       int64_t count, const gradwire_sharer_options* options,
                                       gradwire_sharer** sharer);

/* Collective, between steps, in place of create, set_bits, save, load, restore or regroup, for a rank that
 * cannot make that call. All ranks fail with `cause`, this one too. */
gradwire_status gradwire_sharer_decline(gradwire_transport* transport, const char* cause);

/* Accepts null. It waits until started buckets finish or fail, so no callback may call it. */
void gradwire_sharer_destroy(gradwire_sharer* sharer);

/* Collective, in stream order: one step. Replaces the gradients, one per tensor, by their mean over ranks.
 * All ranks get the same bits. If any holds inf or NaN, all become NaN, and the next step is unharmed. */
gradwire_status gradwire_sharer_average(gradwire_sharer* sharer, const gradwire_view* gradients,
                                        int64_t count, gradwire_stream stream);

/* Collective. Groups the tensors with these indices. A bad index fails on all ranks. On failure *bucket is
 * null. */
gradwire_status gradwire_bucket_create(gradwire_sharer* sharer, const int64_t* tensors, int64_t count,
                                       gradwire_bucket** bucket);

/* Accepts null. It may come in mid-step, or after the sharer's end. */
void gradwire_bucket_destroy(gradwire_bucket* bucket);

/* Collective. Begins to average a bucket's gradients after the work now on `stream`, and returns. Leave their
 * data and the transport alone until wait. A step may start each tensor once. */
gradwire_status gradwire_sharer_start(gradwire_sharer* sharer, const gradwire_bucket* bucket,
                                      const gradwire_view* gradients, int64_t count, gradwire_stream stream);

/* Collective. Later work on `stream` sees the results of the buckets started so far, and the step goes on. An
 * error ends it. */
gradwire_status gradwire_sharer_collect(gradwire_sharer* sharer, gradwire_stream stream);

/* Collective. Ends the step: later work on `stream` sees the results. The calls below, but for get_route,
 * get_budget and get_shard, are for use between steps. */
gradwire_status gradwire_sharer_wait(gradwire_sharer* sharer, gradwire_stream stream);

/* Waits for `stream` until the deadline, and reports what went wrong in the steps on it. */
gradwire_status gradwire_sharer_synchronize(gradwire_sharer* sharer, gradwire_stream stream);

/* Collective over `shards`, which leads to one rank of each sharer of a sharded model. An automatic budget
 * then takes the same bits in all, and the sharer keeps the transport alive, until a regroup. */
gradwire_status gradwire_sharer_choose_with(gradwire_sharer* sharer, gradwire_transport* shards);

/* Collective. Waits for `stream`, and sets the budget of the tensors with these indices, or of all if `count`
 * is 0. Nothing is lost. A bad argument fails on all ranks. Capture CUDA graphs again afterwards. */
gradwire_status gradwire_sharer_set_bits(gradwire_sharer* sharer, double bits, const int64_t* tensors,
                                         int64_t count, gradwire_stream stream);

/* In stream order, on all ranks alike. Says by which factor the last results were multiplied before use, as
 * by clipping; 0 undoes the step. `factors` lies on the device, and holds one float or one for each tensor.
 * It needs rollback. */
gradwire_status gradwire_sharer_applied(gradwire_sharer* sharer, const float* factors, int64_t count,
                                        gradwire_stream stream);

/* The same for one factor that the host knows. */
gradwire_status gradwire_sharer_applied_value(gradwire_sharer* sharer, float factor, gradwire_stream stream);

/* In stream order, on all ranks alike. Undoes the last step. It needs rollback. */
gradwire_status gradwire_sharer_roll_back(gradwire_sharer* sharer, gradwire_stream stream);

/* In stream order, on all ranks with the same values. Takes back a result of the last step that the caller
 * could not use, so that later steps deliver it again. */
gradwire_status gradwire_sharer_give_back(gradwire_sharer* sharer, int64_t tensor,
                                          const gradwire_view* result, gradwire_stream stream);

/* Waits for `stream`, and gives what save would write for this rank. Pass its data to gradwire_free. */
gradwire_status gradwire_sharer_get_state(gradwire_sharer* sharer, gradwire_bytes* state,
                                          gradwire_stream stream);

/* Collective. Like load, from states of one step. Together the ranks must pass that of every rank. */
gradwire_status gradwire_sharer_restore(gradwire_sharer* sharer, const gradwire_bytes* states, int64_t count,
                                        gradwire_resumed* resumed, gradwire_stream stream);

/* Collective. Writes this rank's state and the attachment to a file in `directory`. Once all ranks' files are
 * safe, it removes older checkpoints there. It refuses a folder with other tensors, or of another live job.
 */
gradwire_status gradwire_sharer_save(gradwire_sharer* sharer, const char* directory, const void* attachment,
                                     int64_t bytes, gradwire_stream stream);

/* Collective. Resumes from the newest complete checkpoint. If it fails, nothing has changed. */
gradwire_status gradwire_sharer_load(gradwire_sharer* sharer, const char* directory,
                                     gradwire_resumed* resumed, gradwire_stream stream);

/* Collective over `transport`. Moves the sharer to its ranks, with this rank's residuals unless `afresh` is
 * non-zero; see Sharer::regroup. Once it has succeeded, the sharer has let go of the old transport. After a
 * failure it calls no callback of the new one. */
gradwire_status gradwire_sharer_regroup(gradwire_sharer* sharer, gradwire_transport* transport,
                                        int32_t afresh, gradwire_regrouped* regrouped,
                                        gradwire_stream stream);

/* Like gradwire_codec_read. */
gradwire_status gradwire_sharer_read(gradwire_sharer* sharer, gradwire_account account, int64_t tensor,
                                     float* values, int64_t elements, gradwire_stream stream);

/* Waits for `stream`, and then queues on it a copy of each tensor's residual into a float32 view on the
 * sharer's device. `stream` must follow the last step, and the next step must follow `stream`. */
gradwire_status gradwire_sharer_copy_residuals(gradwire_sharer* sharer, const gradwire_view* targets,
                                               int64_t count, gradwire_stream stream);

/* Waits for `stream`, and gives for each tensor the factor of gradwire_sharer_applied at which its residual
 * counts, or 0 if none is known. `factors` lies in host memory. */
gradwire_status gradwire_sharer_get_usual_factors(gradwire_sharer* sharer, float* factors, int64_t count,
                                                  gradwire_stream stream);

gradwire_status gradwire_sharer_get_route(const gradwire_sharer* sharer, gradwire_route* route);

/* `tensors` gets the bits of each tensor, or `count` is 0. */
gradwire_status gradwire_sharer_get_budget(const gradwire_sharer* sharer, gradwire_budget* budget,
                                           double* tensors, int64_t count);

/* The elements of a tensor whose mean `rank` gets: all of them, except with reduce-scatter. */
gradwire_status gradwire_sharer_get_shard(const gradwire_sharer* sharer, int64_t tensor, int32_t rank,
                                          int64_t* first, int64_t* elements);

/* Waits for `stream`. `codec` may be null. */
gradwire_status gradwire_sharer_get_stats(gradwire_sharer* sharer, gradwire_sharer_stats* stats,
                                          gradwire_codec_stats* codec, gradwire_stream stream);

/* Waits for `stream`, and needs a shaped route. `tensors` has an element for each tensor, or `count` is 0.
 * Only `total` needs its size set. */
gradwire_status gradwire_sharer_get_health(gradwire_sharer* sharer, gradwire_health* total,
                                           gradwire_health* tensors, int64_t count, gradwire_stream stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* GRADWIRE_GRADWIRE_H */
