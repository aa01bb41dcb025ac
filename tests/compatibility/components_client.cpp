// A program written against the components of gradwire 0.1.0, which every later version must build and pass
// unchanged. Under mpirun, the ranks average a system of equations and solve it. With the argument "cuda"
// they do that on the first GPU that each sees, over NCCL.

#include <array>
#include <cmath>
#include <gradwire/buffer.hpp>
#include <gradwire/linalg.hpp>
#include <gradwire/mpi.hpp>
#include <gradwire/nccl.hpp>
#include <gradwire/sharer.hpp>
#include <iostream>
#include <string_view>

#include "require.hpp"

namespace {

using namespace gradwire;  // NOLINT(google-build-using-namespace): as users may.

void solve_together(Device device) {
  const auto transport = device.is_cuda() ? nccl_transport(MPI_COMM_WORLD, {.device = device})
                                          : mpi_transport(MPI_COMM_WORLD, {.timeout = Seconds(60)});
  // The ranks' offsets cancel, which leaves 2x + y = 4 and x + 3y = 7.
  const auto offset = static_cast<float>((2 * transport->rank()) + 1 - transport->ranks());
  const std::array own{2 + offset, 1.0F, 1.0F, 3 - offset, 4 + offset, 7.0F};
  const Buffer system = Buffer::copy_of(view_of(own), device);
  const OwnedStream stream(device);
  Sharer sharer(transport, {{"system", 6}}, {.exchange = Exchange::gather});
  sharer.average(std::array{system.view()}, stream.get());
  sharer.synchronize(stream.get());

  linalg::Context context(device, stream.get());
  const linalg::Matrix a = linalg::matrix_of(system.view(), 2, 2);
  const linalg::Matrix b = linalg::matrix_of(system.view().slice(4, 2), 2, 1);
  const Buffer pivots(device, DType::int64, 2);
  require(getrf(context, a, pivots.view()).ok(), "the factors");
  getrs(context, linalg::Op::none, a, pivots.view(), b);
  require(std::abs(get(context, b, 0, 0) - 1.0) + std::abs(get(context, b, 1, 0) - 2.0) < 1e-5,
          "the solution");
  if (transport->rank() == 0) std::cout << "gradwire " << version() << '\n';
}

}  // namespace

int main(int count, char** words) try {
  MPI_Init(&count, &words);
  solve_together(count > 1 && std::string_view(words[1]) == "cuda" ? Device::cuda(0) : Device::cpu());
  MPI_Finalize();
} catch (const std::exception& error) {
  require(false, error.what());
}
