#include "share/nd4j/sizes.hpp"

#include "core/fail.hpp"

namespace gradwire {

MessageSizes::MessageSizes(Transport& transport)
    : transport_(transport),
      announcements_(static_cast<std::size_t>(transport.ranks())),
      words_(announcements_.size()) {}

void MessageSizes::exchange(std::int64_t step, std::int64_t words, bool finite, const Nd4jPolicy& policy) {
  announcements_[transport_.rank()] = {words, static_cast<std::uint32_t>(step), finite ? 1U : 0U};
  const auto bytes = static_cast<std::int64_t>(announcements_.size() * sizeof(Announcement));
  transport_.all_gather_host({announcements_.data(), bytes, DType::uint8, Device::cpu()});

  all_finite_ = true;
  for (std::size_t rank = 0; rank < announcements_.size(); ++rank) {
    const Announcement& peer = announcements_[rank];
    if (peer.step != announcements_[0].step) {
      fail(ErrorCode::mismatch, "the message of rank ", rank, " is from step ", peer.step,
           ", but that of rank 0 is from step ", announcements_[0].step);
    }
    if (!policy.is_possible(peer.words)) {
      fail(ErrorCode::bad_message, "rank ", rank, " announced a message of ", peer.words,
           " words, which is neither a bitmap of ", policy.bitmap_words(), " nor a shorter list");
    }
    words_[rank] = peer.words;
    all_finite_ = all_finite_ && peer.finite == 1;
  }
}

}  // namespace gradwire
