#include "encode/faults.hpp"

#include <atomic>
#include <ios>

#include "core/fail.hpp"

namespace gradwire::native {

void raise_faults(Faults& faults) {
  const Word bad_header = std::atomic_ref(faults.bad_header).load();
  const Word damaged_tile = std::atomic_ref(faults.damaged_tile).load();
  if (bad_header == 0 && damaged_tile == 0) return;
  const HeaderVerdict verdict = faults.header;
  faults = {};
  if (bad_header == 0) {
    fail(ErrorCode::bad_message, "the message of rank ", damaged_tile - 1,
         " is damaged: a tile contradicts its slot");
  }
  const std::string message = concat("the message of rank ", bad_header - 1);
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

}  // namespace gradwire::native
