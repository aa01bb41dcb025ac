/* The header of 0.2.0, without its comments. Programs that were compiled with it must keep running. */
#ifndef GRADWIRE_GRADWIRE_H
#define GRADWIRE_GRADWIRE_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
const char* gradwire_version(void);
typedef int32_t gradwire_status;
enum {
  GRADWIRE_OK = 0,
  GRADWIRE_ERROR_INVALID_ARGUMENT = 1,
  GRADWIRE_ERROR_UNAVAILABLE = 2,
  GRADWIRE_ERROR_OUT_OF_MEMORY = 3,
  GRADWIRE_ERROR_DEVICE = 4,
  GRADWIRE_ERROR_TRANSPORT = 5,
  GRADWIRE_ERROR_TIMEOUT = 6,
  GRADWIRE_ERROR_MISMATCH = 7,
  GRADWIRE_ERROR_BAD_MESSAGE = 8,
  GRADWIRE_ERROR_IO = 9,
  GRADWIRE_ERROR_INTERNAL = 100
};
const char* gradwire_last_error(void);
typedef int32_t gradwire_dtype;
enum { GRADWIRE_FLOAT32 = 0, GRADWIRE_FLOAT16 = 1, GRADWIRE_BFLOAT16 = 2 };
enum { GRADWIRE_CPU = 0, GRADWIRE_CUDA = 1 };
typedef struct gradwire_device {
  int32_t kind;
  int32_t index;
} gradwire_device;
typedef void* gradwire_stream;
gradwire_status gradwire_stream_wait(gradwire_device device, gradwire_stream stream, gradwire_stream other);
gradwire_status gradwire_device_of(gradwire_device user, const void* data, gradwire_device* found);
typedef struct gradwire_bytes {
  void* data;
  int64_t bytes;
} gradwire_bytes;
void gradwire_free(void* data);
typedef struct gradwire_tensor_spec {
  const char* name;
  int64_t elements;
  gradwire_dtype dtype;
} gradwire_tensor_spec;
typedef struct gradwire_view {
  void* data;
  int64_t elements;
  gradwire_dtype dtype;
} gradwire_view;
typedef int32_t gradwire_rounding;
enum { GRADWIRE_ROUNDING_NEAREST = 0, GRADWIRE_ROUNDING_TOWARD_ZERO = 1 };
typedef struct gradwire_codec_options {
  uint64_t size;
  double bits;
  int32_t no_guard;
  int32_t threads;
  gradwire_rounding rounding;
  int32_t track_dropped;
  const double* decay;
  double step_size;
  int64_t guard;
} gradwire_codec_options;
typedef struct gradwire_codec_stats {
  uint64_t size;
  int64_t steps;
  int64_t skipped_steps;
  int64_t deferred_tiles;
  int64_t guard_clips;
  double density;
  double slot_fill;
  double dropped_norm;
  double residual_norm;
} gradwire_codec_stats;
typedef struct gradwire_codec gradwire_codec;
gradwire_status gradwire_codec_create(gradwire_device device, const gradwire_tensor_spec* tensors,
                                      int64_t count, const gradwire_codec_options* options,
                                      gradwire_codec** codec);
void gradwire_codec_destroy(gradwire_codec* codec);
gradwire_status gradwire_codec_get_message_bytes(const gradwire_codec* codec, int64_t* bytes);
gradwire_status gradwire_codec_encode(gradwire_codec* codec, const gradwire_view* gradients, int64_t count,
                                      void* message, int64_t bytes, gradwire_stream stream);
gradwire_status gradwire_codec_decode(gradwire_codec* codec, const void* messages, int64_t bytes,
                                      const gradwire_view* results, int64_t count, float scale,
                                      gradwire_stream stream);
gradwire_status gradwire_codec_get_stats(gradwire_codec* codec, gradwire_codec_stats* stats,
                                         gradwire_stream stream);
typedef int32_t gradwire_account;
enum { GRADWIRE_RESIDUAL = 0, GRADWIRE_DROPPED = 1 };
gradwire_status gradwire_codec_read(gradwire_codec* codec, gradwire_account account, int64_t tensor,
                                    float* values, int64_t elements, gradwire_stream stream);
typedef struct gradwire_transport gradwire_transport;
gradwire_status gradwire_transport_create_in_process(gradwire_device device, int32_t ranks, double timeout,
                                                     gradwire_transport** transports);
typedef struct gradwire_collectives {
  uint64_t size;
  void* context;
  int32_t rank;
  int32_t ranks;
  gradwire_status (*all_to_all)(void* context, const gradwire_bytes* sent, const gradwire_bytes* received,
                                gradwire_stream stream);
  gradwire_status (*all_gather)(void* context, void* data, int64_t bytes, gradwire_stream stream);
  gradwire_status (*all_reduce)(void* context, float* data, int64_t elements, gradwire_stream stream);
  gradwire_status (*all_gather_host)(void* context, void* data, int64_t bytes);
  const char* (*last_error)(void* context);
  int64_t queued;
  gradwire_status (*all_reduce_16)(void* context, void* data, int64_t elements, gradwire_dtype dtype,
                                   gradwire_stream stream);
} gradwire_collectives;
gradwire_status gradwire_transport_create(gradwire_device device, const gradwire_collectives* collectives,
                                          double timeout, gradwire_transport** transport);
void gradwire_transport_detach(gradwire_transport* transport);
void gradwire_transport_destroy(gradwire_transport* transport);
typedef int32_t gradwire_exchange;
enum {
  GRADWIRE_EXCHANGE_AUTO = 0,
  GRADWIRE_EXCHANGE_GATHER = 1,
  GRADWIRE_EXCHANGE_SHARDED = 2,
  GRADWIRE_EXCHANGE_TWO_LEVEL = 3,
  GRADWIRE_EXCHANGE_DENSE = 4,
  GRADWIRE_EXCHANGE_REDUCE_SCATTER = 5
};
enum { GRADWIRE_ND4J_ADAPTIVE = 0, GRADWIRE_ND4J_FIXED = 1, GRADWIRE_ND4J_TARGET_SPARSITY = 2 };
typedef struct gradwire_nd4j_options {
  uint64_t size;
  int64_t policy;
  double threshold;
  double min_sparsity;
  double max_sparsity;
  double target_sparsity;
  double factor;
  double clip_multiple;
  int32_t clip_period;
  int32_t sum;
} gradwire_nd4j_options;
typedef struct gradwire_shape {
  const int64_t* sizes;
  int64_t dimensions;
} gradwire_shape;
#define GRADWIRE_BITS_DENSE __builtin_huge_val()
#define GRADWIRE_BITS_AUTO (-1.0)
typedef struct gradwire_sharer_options {
  uint64_t size;
  const gradwire_codec_options* codec;
  const gradwire_nd4j_options* nd4j;
  const float* loss_scale;
  const int32_t* node;
  gradwire_exchange exchange;
  int32_t rollback;
  int64_t no_rollback;
  const gradwire_shape* shapes;
  int64_t no_shaping;
  double least_bits;
  double slack;
  int64_t no_rebalance;
  int64_t pack_residuals;
} gradwire_sharer_options;
typedef struct gradwire_route {
  uint64_t size;
  gradwire_exchange exchange;
  gradwire_exchange across_nodes;
  int64_t bytes_sent;
  int64_t in_node_bytes;
  const char* notice;
  int64_t shaped;
} gradwire_route;
typedef struct gradwire_budget {
  uint64_t size;
  double bits;
  int64_t automatic;
  int64_t measuring;
  int64_t resting;
  const char* reason;
} gradwire_budget;
typedef struct gradwire_sharer_stats {
  uint64_t size;
  int64_t steps;
  int64_t bytes_sent;
  int64_t in_node_bytes;
  int64_t dense_bytes;
  double encode_seconds;
  double exchange_seconds;
  double decode_seconds;
  double nd4j_threshold;
  int64_t nd4j_bitmap_steps;
  int64_t dense_own_type_bytes;
} gradwire_sharer_stats;
typedef struct gradwire_health {
  uint64_t size;
  double gradient_norm;
  double worst_rows;
  double residual_steps;
} gradwire_health;
typedef struct gradwire_resumed {
  uint64_t size;
  int32_t ranks;
  int32_t exact;
  gradwire_bytes attachment;
} gradwire_resumed;
typedef struct gradwire_regrouped {
  uint64_t size;
  int64_t steps;
  int32_t source;
  int32_t behind;
  int32_t any_behind;
  int32_t fresh;
  int64_t lost;
} gradwire_regrouped;
typedef struct gradwire_sharer gradwire_sharer;
typedef struct gradwire_bucket gradwire_bucket;
gradwire_status gradwire_sharer_create(gradwire_transport* transport, const gradwire_tensor_spec* tensors,
                                       int64_t count, const gradwire_sharer_options* options,
                                       gradwire_sharer** sharer);
gradwire_status gradwire_sharer_decline(gradwire_transport* transport, const char* cause);
void gradwire_sharer_destroy(gradwire_sharer* sharer);
gradwire_status gradwire_sharer_average(gradwire_sharer* sharer, const gradwire_view* gradients,
                                        int64_t count, gradwire_stream stream);
gradwire_status gradwire_bucket_create(gradwire_sharer* sharer, const int64_t* tensors, int64_t count,
                                       gradwire_bucket** bucket);
void gradwire_bucket_destroy(gradwire_bucket* bucket);
gradwire_status gradwire_sharer_start(gradwire_sharer* sharer, const gradwire_bucket* bucket,
                                      const gradwire_view* gradients, int64_t count, gradwire_stream stream);
gradwire_status gradwire_sharer_collect(gradwire_sharer* sharer, gradwire_stream stream);
gradwire_status gradwire_sharer_wait(gradwire_sharer* sharer, gradwire_stream stream);
gradwire_status gradwire_sharer_synchronize(gradwire_sharer* sharer, gradwire_stream stream);
gradwire_status gradwire_sharer_choose_with(gradwire_sharer* sharer, gradwire_transport* shards);
gradwire_status gradwire_sharer_set_bits(gradwire_sharer* sharer, double bits, const int64_t* tensors,
                                         int64_t count, gradwire_stream stream);
gradwire_status gradwire_sharer_applied(gradwire_sharer* sharer, const float* factors, int64_t count,
                                        gradwire_stream stream);
gradwire_status gradwire_sharer_applied_value(gradwire_sharer* sharer, float factor, gradwire_stream stream);
gradwire_status gradwire_sharer_roll_back(gradwire_sharer* sharer, gradwire_stream stream);
gradwire_status gradwire_sharer_give_back(gradwire_sharer* sharer, int64_t tensor,
                                          const gradwire_view* result, gradwire_stream stream);
gradwire_status gradwire_sharer_get_state(gradwire_sharer* sharer, gradwire_bytes* state,
                                          gradwire_stream stream);
gradwire_status gradwire_sharer_restore(gradwire_sharer* sharer, const gradwire_bytes* states, int64_t count,
                                        gradwire_resumed* resumed, gradwire_stream stream);
gradwire_status gradwire_sharer_save(gradwire_sharer* sharer, const char* directory, const void* attachment,
                                     int64_t bytes, gradwire_stream stream);
gradwire_status gradwire_sharer_load(gradwire_sharer* sharer, const char* directory,
                                     gradwire_resumed* resumed, gradwire_stream stream);
gradwire_status gradwire_sharer_regroup(gradwire_sharer* sharer, gradwire_transport* transport,
                                        int32_t afresh, gradwire_regrouped* regrouped,
                                        gradwire_stream stream);
gradwire_status gradwire_sharer_read(gradwire_sharer* sharer, gradwire_account account, int64_t tensor,
                                     float* values, int64_t elements, gradwire_stream stream);
gradwire_status gradwire_sharer_copy_residuals(gradwire_sharer* sharer, const gradwire_view* targets,
                                               int64_t count, gradwire_stream stream);
gradwire_status gradwire_sharer_get_usual_factors(gradwire_sharer* sharer, float* factors, int64_t count,
                                                  gradwire_stream stream);
gradwire_status gradwire_sharer_get_route(const gradwire_sharer* sharer, gradwire_route* route);
gradwire_status gradwire_sharer_get_budget(const gradwire_sharer* sharer, gradwire_budget* budget,
                                           double* tensors, int64_t count);
gradwire_status gradwire_sharer_get_shard(const gradwire_sharer* sharer, int64_t tensor, int32_t rank,
                                          int64_t* first, int64_t* elements);
gradwire_status gradwire_sharer_get_stats(gradwire_sharer* sharer, gradwire_sharer_stats* stats,
                                          gradwire_codec_stats* codec, gradwire_stream stream);
gradwire_status gradwire_sharer_get_health(gradwire_sharer* sharer, gradwire_health* total,
                                           gradwire_health* tensors, int64_t count, gradwire_stream stream);
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
