// The NativeStore's calls that take its contents to a checkpoint and back.

#include "core/fail.hpp"
#include "share/native/store.hpp"

namespace gradwire {
namespace {

using native::EncoderStorage;

std::ptrdiff_t first_word(const RankPlan& plan, std::size_t tensor) {
  return plan.history_starts[tensor] * std::ptrdiff_t{EncoderStorage::stored_history_words};
}

}  // namespace

std::vector<float> NativeStore::usual_factors(Stream stream) {
  std::vector<float> factors(tensors_.size());
  std::ranges::transform(fetch_records<ResultUse>(uses_, stream), factors.begin(), &ResultUse::usual);
  return factors;
}

Snapshot NativeStore::snapshot(Stream stream) {
  const std::vector<native::Word> words = storage_.stored_histories(stream);
  const std::vector<float> usual = usual_factors(stream);
  auto shaping = shaping_ ? shaping_->words(stream) : std::vector<std::vector<native::Word>>(tensors_.size());
  Snapshot snapshot{.codec = "native", .stripes = plan_->node.size()};
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    const OwnedRange stripe = plan_->stripe(index);
    std::vector history(words.begin() + first_word(*plan_, index),
                        words.begin() + first_word(*plan_, index + 1));
    snapshot.tensors.push_back({.name = tensors_[index].name,
                                .elements = tensors_[index].elements,
                                .dropped = storage_.tracks_dropped() ? storage_.dropped(index) : View{},
                                .stripe = {stripe.first, stripe.elements},
                                .history = std::move(history),
                                .shaping = std::move(shaping[index]),
                                .usual_factor = usual[index]});
  }
  if (!has_residuals()) return snapshot;
  place_residuals(snapshot);
  for (std::size_t index = 0; packed_ && index < tensors_.size(); ++index) {
    copy_to_host(residual(index, stream), snapshot.tensors[index].residual, stream);
  }
  return snapshot;
}

void NativeStore::place_residuals(Snapshot& snapshot) const {
  if (packed_)
    snapshot.memory = std::make_shared<Buffer>(Device::cpu(), DType::float32, storage_.padded_elements());
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    snapshot.tensors[index].residual =
        packed_ ? snapshot.memory->view().slice(starts_[index], tensors_[index].elements)
                : storage_.residual(index);
  }
}

void NativeStore::add_residuals(Snapshot& snapshot) {
  make_residuals();
  place_residuals(snapshot);
}

void NativeStore::check_histories(const Snapshot& loaded) const {
  static_cast<void>(parse_histories(loaded));
  for (std::size_t index = 0; shaping_ && index < tensors_.size(); ++index) {
    shaping_->check(index, loaded.tensors[index].shaping);
  }
}

void NativeStore::resume(const Snapshot& loaded, Stream stream) {
  const Parsed parsed = parse_histories(loaded);
  for (std::size_t index = 0; packed_ && has_residuals() && index < tensors_.size(); ++index) {
    edit_residual(index, stream, [&](View owed) { copy(loaded.tensors[index].residual, owed, stream); });
  }
  storage_.restore_histories(parsed.histories, stream);
  if (shaping_) {
    std::vector<std::span<const native::Word>> words(tensors_.size());
    for (std::size_t index = 0; index < words.size(); ++index) words[index] = loaded.tensors[index].shaping;
    shaping_->restore(words, stream);
  }
  if (has_rollback_) {
    store_records(parsed.uses, uses_, stream);
    store_records(std::vector<SavedTotals>(1), saved_totals_, stream);
  }
  has_step_ = false;
  abandoned_ = false;
  resting_ = false;
}

NativeStore::Parsed NativeStore::parse_histories(const Snapshot& loaded) const {
  std::vector<native::Word> words(first_word(*plan_, tensors_.size()));
  std::vector<ResultUse> uses(tensors_.size());
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    uses[index].usual = loaded.tensors[index].usual_factor;
    const std::vector<native::Word>& history = loaded.tensors[index].history;
    if (history.empty()) continue;
    const auto refuse = [&](const auto&... why) {
      fail(ErrorCode::bad_message, "the checkpoint's history of \"", tensors_[index].name, "\" ", why...);
    };
    if (std::ssize(history) != first_word(*plan_, index + 1) - first_word(*plan_, index)) {
      refuse("does not fit its arrangement");
    }
    std::ranges::copy(history, words.begin() + first_word(*plan_, index));
  }
  return {EncoderStorage::parse_histories(words, plan_->history_tiles), std::move(uses)};
}

}  // namespace gradwire
