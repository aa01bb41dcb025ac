#include "encode/faults.hpp"

#include <atomic>
#include <ios>

#include "core/fail.hpp"

namespace gradwire::native {

std::string name_message(int rank) {
  return rank == lone_message ? "the message" : concat("the message of rank ", rank);
}

void raise_header_fault(const HeaderCheck& check, int rank, int first_rank) {
  const std::string message = name_message(rank);
  switch (check.fault) {
    case HeaderFault::version:
      fail(ErrorCode::bad_message, message, " has format version ", check.found,
           "; this build reads version ", check.expected);
    case HeaderFault::layout:
      fail(ErrorCode::mismatch, message, " was made for other tensors or another budget: its layout hash is ",
           std::hex, check.found, ", not ", check.expected);
    case HeaderFault::step_number:
      fail(ErrorCode::mismatch, message, " is from step ", check.found, ", but that of rank ", first_rank,
           " is from step ", check.expected);
    case HeaderFault::shaping:
      fail(ErrorCode::mismatch, message, " was shaped with other scales and directions than that of rank ",
           first_rank,
           ": only one of them undid a step, but roll_back and applied must be called on all ranks alike");
    default:
      fail(ErrorCode::bad_message, message, " is not a gradwire message: it starts with 0x", std::hex,
           check.found);
  }
}

std::optional<TakenFault> take_fault(Faults& faults) {
  const auto bad_header = static_cast<int>(std::atomic_ref(faults.bad_header).load());
  const auto damaged_tile = static_cast<int>(std::atomic_ref(faults.damaged_tile).load());
  if (bad_header == 0 && damaged_tile == 0) return std::nullopt;
  const TakenFault fault =
      bad_header != 0 ? TakenFault{bad_header - 1, faults.header} : TakenFault{damaged_tile - 1};
  faults = {};
  return fault;
}

void raise_faults(Faults& faults) {
  const std::optional<TakenFault> fault = take_fault(faults);
  if (!fault) return;
  if (fault->header) raise_header_fault(*fault->header, fault->message);
  fail(ErrorCode::bad_message, name_message(fault->message), " is damaged: a tile contradicts its slot");
}

}  // namespace gradwire::native
