// The calls of a Sharer that save and resume.

#include "share/sharer_impl.hpp"

namespace gradwire {

std::vector<std::byte> Sharer::state(Stream stream) {
  impl_->wait_to_read("state", stream);
  return checkpoint::state(impl_->transport(), impl_->earlier_steps + impl_->store->steps(stream),
                           impl_->snapshot(stream));
}

Resumed Sharer::restore(std::span<const std::span<const std::byte>> states, Stream stream) {
  Impl& self = *impl_;
  return self.with_snapshot("restore", stream, [&](Snapshot& snapshot) {
    checkpoint::Restored restored = checkpoint::restore(self.transport(), states, snapshot, *self.store);
    self.resume(snapshot, restored.resumed.exact, stream);
    self.earlier_steps = restored.steps - self.store->steps(stream);
    return std::move(restored.resumed);
  });
}

void Sharer::save(const std::filesystem::path& directory, std::span<const std::byte> attachment,
                  Stream stream) {
  Impl& self = *impl_;
  self.with_snapshot("save", stream, [&](const Snapshot& snapshot) {
    checkpoint::FolderLock lock = self.folders.lock(self.transport(), directory);
    checkpoint::save(self.transport(), directory, snapshot, attachment);
    self.folders.keep(directory, std::move(lock));
  });
}

std::optional<Resumed> Sharer::load(const std::filesystem::path& directory, Stream stream) {
  Impl& self = *impl_;
  return self.with_snapshot("load", stream, [&](Snapshot& snapshot) {
    checkpoint::FolderLock lock = self.folders.lock(self.transport(), directory);
    std::optional<Resumed> resumed = checkpoint::load(self.transport(), directory, snapshot, *self.store);
    if (resumed) self.resume(snapshot, resumed->exact, stream);
    self.folders.keep(directory, std::move(lock));
    return resumed;
  });
}

}  // namespace gradwire
