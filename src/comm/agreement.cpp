#include "comm/agreement.hpp"

#include <array>
#include <string_view>

#include "core/fail.hpp"

namespace gradwire::comm {

void succeed_or_fail_together(Transport& transport, const std::function<void()>& local) {
  struct Outcome {
    int code = 0;
    std::array<char, 508> text{};
  };
  Outcome mine;
  const auto note = [&](ErrorCode code, std::string_view text) {
    mine.code = static_cast<int>(code);
    text.copy(mine.text.data(), mine.text.size() - 1);
  };
  try {
    local();
  } catch (const Error& error) {
    note(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    note(ErrorCode::out_of_memory, "out of host memory");
  }
  const std::vector<Outcome> all = gather_records(transport, mine);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Outcome& outcome = all[rank];
    if (outcome.code != 0)
      fail(static_cast<ErrorCode>(outcome.code), "rank ", rank, ": ", outcome.text.data());
  }
}

}  // namespace gradwire::comm
