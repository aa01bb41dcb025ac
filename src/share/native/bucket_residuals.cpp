#include "share/native/bucket_residuals.hpp"

#include <utility>

namespace gradwire {

BucketResiduals::BucketResiduals(const NativeStore& store, std::span<const std::size_t> tensors)
    : store_(store), starts_(store.starts_) {
  if (!store.packed_) return;
  const std::size_t count = store.tensors_.size();
  std::int64_t first_side = starts_[count];
  std::int64_t end = starts_.back();
  // What is dropped is laid out like the residuals, so then they keep their places.
  if (!store.storage_.tracks_dropped()) {
    end = 0;
    for (const std::size_t offset : {std::size_t{0}, count}) {
      first_side = end;
      for (const std::size_t tensor : tensors)
        starts_[offset + tensor] = std::exchange(end, end + store.padded_length(offset + tensor));
    }
  }
  unpacked_ = store.unpacked_.floats(end);
  sides_ = unpacked_->view().slice(first_side, end - first_side);
  selection_ = store.packed_->select(tensors, starts_);
}

float* BucketResiduals::values() const {
  if (!store_.has_residuals()) return nullptr;
  return unpacked_ ? records_in<float>(*unpacked_) : store_.storage_.memory().residuals;
}

bool BucketResiduals::unpacks() const { return unpacked_ && store_.has_residuals() && !store_.resting_; }

void BucketResiduals::open(Stream stream) const {
  if (!unpacks()) return;
  if (store_.shaping_) zero(sides_, stream);
  store_.packed_.value().unpack(selection_, values(), stream);
}

void BucketResiduals::close(Stream stream) const {
  if (unpacks()) store_.packed_.value().pack(selection_, values(), stream);
}

std::unique_ptr<native::MessageCoder> BucketResiduals::make_coder(native::Layout layout) const {
  native::CodecMemory memory = store_.storage_.memory();
  memory.residuals = values();
  memory.loss_scale = store_.loss_scale_ != nullptr ? &store_.status()->loss_scale : nullptr;
  memory.dropped_weight = static_cast<float>(store_.plan_->node.size());
  memory.one_message_a_step = false;
  return native::make_coder(store_.device_, std::move(layout), memory, store_.options_);
}

shaping::Stage BucketResiduals::make_stage(std::span<const std::size_t> tensors) const {
  std::vector<shaping::Member> members;
  for (const std::size_t tensor : tensors) {
    members.push_back({shaping::Geometry(store_.tensor(tensor)), store_.shaping_.value().matrix(tensor),
                       values() + start(store_.tensors_.size() + tensor)});
    members.back().matrix.residual = values() + start(tensor);
  }
  return {store_.scratch_, store_.runner_, members, store_.status()};
}

Flatten BucketResiduals::flatten(float weight, float* flat, native::Word limit_bits) const {
  return {store_.status(), limit_bits, weight, flat, values()};
}

Unflatten BucketResiduals::unflatten_or_drop(const float* flat) const {
  return {store_.status(), flat, dropped()};
}

Weigh BucketResiduals::weigh(float weight) const {
  return {store_.status(), weight, store_.resting_ ? nullptr : values()};
}

Withhold BucketResiduals::withhold_or_drop() const { return {store_.status(), dropped()}; }

FinishShard BucketResiduals::finish_shard(float weight, const float* sums) const {
  return {store_.status(), weight, sums, values(), dropped()};
}

}  // namespace gradwire
