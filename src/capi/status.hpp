#pragma once

#include "gradwire/gradwire.h"

namespace gradwire::capi {

/// Call it inside a catch block. Keeps the exception's text for gradwire_last_error.
gradwire_status status_of_exception() noexcept;

/// The body of every C function that can fail.
template <class Body>
gradwire_status guarded(const Body& body) noexcept {
  try {
    body();
    return GRADWIRE_OK;
  } catch (...) {
    return status_of_exception();
  }
}

}  // namespace gradwire::capi
