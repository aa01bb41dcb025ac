#include "capi/status.hpp"

#include <array>
#include <cstdio>
#include <new>

#include "gradwire/device.hpp"
#include "gradwire/error.hpp"

namespace gradwire::capi {
namespace {

constexpr gradwire_status status_of(ErrorCode code) { return static_cast<gradwire_status>(code); }

static_assert(status_of(ErrorCode::invalid_argument) == GRADWIRE_ERROR_INVALID_ARGUMENT);
static_assert(status_of(ErrorCode::unavailable) == GRADWIRE_ERROR_UNAVAILABLE);
static_assert(status_of(ErrorCode::out_of_memory) == GRADWIRE_ERROR_OUT_OF_MEMORY);
static_assert(status_of(ErrorCode::device) == GRADWIRE_ERROR_DEVICE);
static_assert(status_of(ErrorCode::transport) == GRADWIRE_ERROR_TRANSPORT);
static_assert(status_of(ErrorCode::timeout) == GRADWIRE_ERROR_TIMEOUT);
static_assert(status_of(ErrorCode::mismatch) == GRADWIRE_ERROR_MISMATCH);
static_assert(status_of(ErrorCode::bad_message) == GRADWIRE_ERROR_BAD_MESSAGE);
static_assert(status_of(ErrorCode::io) == GRADWIRE_ERROR_IO);

// The text has a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 1024> last_error{};

gradwire_status record(gradwire_status status, const char* text) {
  std::snprintf(last_error.data(), last_error.size(), "%s", text);
  return status;
}

}  // namespace

gradwire_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(status_of(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return record(GRADWIRE_ERROR_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(GRADWIRE_ERROR_INTERNAL, error.what());
  } catch (...) {
    return record(GRADWIRE_ERROR_INTERNAL, "an exception of unknown type");
  }
}

}  // namespace gradwire::capi

const char* gradwire_last_error() { return gradwire::capi::last_error.data(); }

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a whole string literal.
const char* gradwire_version() { return gradwire::version().data(); }
