#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>

#include "arrays/thrust_user.hpp"
#include "gradwire/allocators.hpp"

namespace gradwire::test {

int sum_with_thrust(Workspace::Scope& scope, int count, int value) {
  using Allocator = ScratchAllocator<int, thrust::device_ptr>;
  const thrust::device_vector<int, Allocator> values(count, value, Allocator(scope));
  ScratchAllocator<char> temporaries(scope);
  return thrust::reduce(thrust::cuda::par(temporaries), values.begin(), values.end());
}

}  // namespace gradwire::test
