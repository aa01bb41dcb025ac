#include "cli/bench/linalg/raw.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::bench {

std::unique_ptr<RawLibrary> make_cuda_library(int /*order*/, Device /*gpu*/, Stream /*stream*/) {
  throw Error(ErrorCode::unavailable, cuda_info().why_unavailable);
}

}  // namespace gradwire::cli::bench
