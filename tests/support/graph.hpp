#pragma once

#include <cuda_runtime_api.h>

#include "core/cuda/runtime.hpp"

namespace gradwire::test {

/// The work that `queue` puts on a stream, captured in a CUDA graph and not yet run.
class Graph {
 public:
  template <class Queue>
  Graph(Stream stream, cudaStreamCaptureMode mode, Queue queue) : stream_(stream) {
    gpu::check(cudaStreamBeginCapture(stream, mode), "cudaStreamBeginCapture");
    queue();
    gpu::check(cudaStreamEndCapture(stream, &graph_), "cudaStreamEndCapture");
    gpu::check(cudaGraphInstantiate(&executable_, graph_, 0), "cudaGraphInstantiate");
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
  }

  void replay() const { gpu::check(cudaGraphLaunch(executable_, stream_), "cudaGraphLaunch"); }

 private:
  Stream stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace gradwire::test
