#pragma once

#include "encode/layout.hpp"

namespace gradwire::native {

/// inspect_message for the message of `rank`, of the right size, whose step must be that of `first`.
MessageInfo inspect(const Word* message, const Word* first, const Layout& layout, int rank);

}  // namespace gradwire::native
