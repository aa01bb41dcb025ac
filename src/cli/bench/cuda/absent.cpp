#include "cli/bench/machine.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::bench {

std::unique_ptr<Machine> make_cuda_machine(Device /*gpu*/) {
  throw Error(ErrorCode::unavailable, cuda_info().why_unavailable);
}

}  // namespace gradwire::cli::bench
