#pragma once

namespace gradwire::comm {

/// Throws unless in_process_transports makes that many.
void check_in_process_ranks(int ranks);

}  // namespace gradwire::comm
