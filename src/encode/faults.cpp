#include "encode/faults.hpp"

#include <atomic>
#include <ios>

#include "core/fail.hpp"

namespace gradwire::native {

std::string name_message(int rank) {
  return rank == lone_message ? "the message" : concat("the message of rank ", rank);
}

void raise_header_fault(const HeaderVerdict& verdict, int rank) {
  const std::string message = name_message(rank);
  switch (verdict.fault) {
    case HeaderFault::version:
      fail(ErrorCode::bad_message, message, " has format version ", verdict.found,
           "; this build reads version ", verdict.expected);
    case HeaderFault::layout:
      fail(ErrorCode::mismatch, message, " was made for other tensors or another budget: its layout hash is ",
           std::hex, verdict.found, ", not ", verdict.expected);
    case HeaderFault::step_number:
      fail(ErrorCode::mismatch, message, " is from step ", verdict.found,
           ", but that of rank 0 is from step ", verdict.expected);
    default:
      fail(ErrorCode::bad_message, message, " is not a gradwire message: it starts with 0x", std::hex,
           verdict.found);
  }
}

void raise_faults(Faults& faults) {
  const auto bad_header = static_cast<int>(std::atomic_ref(faults.bad_header).load());
  const auto damaged_tile = static_cast<int>(std::atomic_ref(faults.damaged_tile).load());
  if (bad_header == 0 && damaged_tile == 0) return;
  const HeaderVerdict verdict = faults.header;
  faults = {};
  if (bad_header != 0) raise_header_fault(verdict, bad_header - 1);
  fail(ErrorCode::bad_message, name_message(damaged_tile - 1), " is damaged: a tile contradicts its slot");
}

}  // namespace gradwire::native
