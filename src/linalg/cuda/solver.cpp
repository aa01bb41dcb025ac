#include "linalg/blas_calls.hpp"
#include "linalg/cuda/libraries.hpp"
#include "memory/records.hpp"

namespace gradwire::linalg::detail {
namespace {

/// The scratch of one call. cuSOLVER counts it in bytes, on the device and on the host.
class Scratchpad {
 public:
  Scratchpad(Workspace& workspace, Workspace& host_workspace)
      : device_scope_(workspace),
        host_scope_(host_workspace),
        info_(device_scope_.allocate(DType::int32, 1)) {}

  /// `query` stores the two sizes, and `routine` takes the two buffers and info.
  void run(const char* name, const auto& query, const auto& routine) {
    std::size_t device_bytes = 0;
    std::size_t host_bytes = 0;
    check(query(&device_bytes, &host_bytes), name);
    check(routine(take(device_scope_, device_bytes), device_bytes, take(host_scope_, host_bytes), host_bytes,
                  info().as<int>()),
          name);
  }

  [[nodiscard]] View info() const { return info_.view(); }

 private:
  static void* take(Workspace::Scope& scope, std::size_t bytes) {
    return scope.allocate(DType::uint8, std::max<std::int64_t>(1, static_cast<std::int64_t>(bytes)))
        .view()
        .data;
  }

  Workspace::Scope device_scope_;
  Workspace::Scope host_scope_;
  Scratch info_;
};

class Cusolver final : public Solver {
 public:
  Cusolver(Device device, Stream stream)
      : device_(device), stream_(stream), handle_(nullptr, {device}), params_(nullptr, {device}) {}

  int run(const SolverCall& call, Workspace& workspace, Workspace& host_workspace) override {
    const gpu::DeviceScope scope(device_);
    if (!params_) open();
    Scratchpad scratch(workspace, host_workspace);
    zero(scratch.info(), stream_);
    queue(call, scratch);
    int info = 0;
    copy_to_host(scratch.info(), view_of(&info, 1, Device::cpu()), stream_);
    return info;
  }

 private:
  /// Not before the first solve: a handle takes time and memory that most contexts never need.
  void open() {
    cusolverDnHandle_t handle = nullptr;
    check(GRADWIRE_CUSOLVER(cusolverDnCreate)(&handle), "cusolverDnCreate");
    handle_.reset(handle);
    check(GRADWIRE_CUSOLVER(cusolverDnSetStream)(handle, stream_), "cusolverDnSetStream");
    cusolverDnParams_t params = nullptr;
    check(GRADWIRE_CUSOLVER(cusolverDnCreateParams)(&params), "cusolverDnCreateParams");
    params_.reset(params);
  }

  void queue(const SolverCall& call, Scratchpad& scratch) const {
    cusolverDnHandle_t handle = handle_.get();
    cusolverDnParams_t params = params_.get();
    const cudaDataType type = cuda_code(call.dtype);
    const Address a{call.a.data};
    const int lda = call.a.step;
    if (call.routine == SolverRoutine::getrf) {
      scratch.run(
          "cusolverDnXgetrf",
          [&](auto... sizes) {
            return GRADWIRE_CUSOLVER(cusolverDnXgetrf_bufferSize)(handle, params, call.rows, call.columns,
                                                                  type, a, lda, type, sizes...);
          },
          [&](auto... buffers) {
            return GRADWIRE_CUSOLVER(cusolverDnXgetrf)(handle, params, call.rows, call.columns, type, a, lda,
                                                       Address{call.pivots}, type, buffers...);
          });
    } else if (call.routine == SolverRoutine::getrs) {
      check(GRADWIRE_CUSOLVER(cusolverDnXgetrs)(handle, params, cuda_code(call.op), call.rows,
                                                call.right_sides, type, a, lda, call.pivots, type,
                                                Address{call.b.data}, call.b.step, scratch.info().as<int>()),
            "cusolverDnXgetrs");
    } else {
      const cusolverEigMode_t mode = call.vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
      const auto with_problem = [&](auto function) {
        return [&, function](auto... rest) {
          return function(handle, params, mode, cuda_code(call.triangle), call.rows, type, a, lda,
                          cuda_code(real_type_of(call.dtype)), call.values, type, rest...);
        };
      };
      scratch.run("cusolverDnXsyevd", with_problem(GRADWIRE_CUSOLVER(cusolverDnXsyevd_bufferSize)),
                  with_problem(GRADWIRE_CUSOLVER(cusolverDnXsyevd)));
    }
  }

  Device device_;
  Stream stream_;
  Handle<cusolverDnContext, GRADWIRE_CUSOLVER(cusolverDnDestroy)> handle_;
  Handle<cusolverDnParams, GRADWIRE_CUSOLVER(cusolverDnDestroyParams)> params_;
};

}  // namespace

std::unique_ptr<Solver> make_cuda_solver(Device device, Stream stream) {
  return std::make_unique<Cusolver>(device, stream);
}

}  // namespace gradwire::linalg::detail
