#include <algorithm>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "share/checkpoint/checkpoint.hpp"
#include "share/checkpoint/fetch.hpp"
#include "share/checkpoint/flat_state.hpp"
#include "share/checkpoint/index.hpp"

namespace gradwire::checkpoint {
namespace {

using Files = std::span<const SavedFile>;

/// Collective.
std::vector<std::byte> fetch_whole(Transport& transport, Files files, Section Outline::* section) {
  const Outline& outline = files[inherited_file(transport, files, transport.rank())].outline;
  std::vector<std::byte> whole;
  fetch(transport, files, section, [&](std::span<const std::byte> piece) {
    whole.reserve((outline.*section).bytes);
    whole.insert(whole.end(), piece.begin(), piece.end());
  });
  return whole;
}

/// Collective. The index of the file that this rank inherits.
Snapshot inherited_index(Transport& transport, Files files, const Snapshot& snapshot) {
  const std::vector<std::byte> index = fetch_whole(transport, files, &Outline::index);
  const int file = inherited_file(transport, files, transport.rank());
  const std::string source = concat("the file of rank ", file);
  Snapshot saved;
  comm::succeed_or_fail_together(transport, [&] {
    saved = parse_index(index, files[file].outline.version, source);
    require_resumable(saved, snapshot, source);
  });
  return saved;
}

/// Collective. Whether every rank's file was saved under the arrangement that it has now.
bool is_exact(Transport& transport, Files files, const Snapshot& saved, const Snapshot& snapshot) {
  const int same = std::ssize(files) == transport.ranks() && same_arrangement(saved, snapshot) ? 1 : 0;
  return std::ranges::min(comm::gather_records(transport, same)) == 1;
}

/// Writes what it is given into `state`, from the start. A state that is not kept takes nothing.
Sink filling(const FlatState& state, decltype(&FlatState::write) write) {
  return [&state, write, offset = std::int64_t{0}](std::span<const std::byte> piece) mutable {
    (state.*write)(offset, piece);
    offset += std::ssize(piece);
  };
}

Resumed resume(Transport& transport, Files files, Snapshot& snapshot, Target& target) {
  const Snapshot saved = inherited_index(transport, files, snapshot);
  Resumed resumed{static_cast<int>(files.size()), is_exact(transport, files, saved, snapshot),
                  fetch_whole(transport, files, &Outline::attachment)};
  if (!resumed.exact) take_largest_factors(transport, files, snapshot);

  std::optional<SavedMean> mean;
  std::optional<FlatState> residuals;
  std::optional<FlatState> dropped;
  comm::succeed_or_fail_together(transport, [&] {
    take_budgets(saved, snapshot);
    if (resumed.exact) {
      take_histories(saved, snapshot);
      target.check_histories(snapshot);
    } else {
      mean.emplace(transport, files, snapshot);
    }
    const auto was_saved = [](const SavedFile& file) { return file.outline.residuals.bytes > 0; };
    const auto holds = [](const TensorSnapshot& tensor) { return tensor.residual.size > 0; };
    if (std::ranges::any_of(files, was_saved) && std::ranges::none_of(snapshot.tensors, holds)) {
      target.add_residuals(snapshot);
    }
    residuals.emplace(snapshot, &TensorSnapshot::residual);
    dropped.emplace(snapshot, &TensorSnapshot::dropped);
  });

  try {
    comm::succeed_or_fail_together(transport, [&] {
      residuals->clear();
      dropped->clear();
    });
    if (resumed.exact) {
      fetch(transport, files, &Outline::residuals, filling(*residuals, &FlatState::write));
      fetch(transport, files, &Outline::dropped, filling(*dropped, &FlatState::write));
    } else {
      mean->stream(&Outline::residuals, static_cast<float>(snapshot.stripes),
                   filling(*residuals, &FlatState::write_stripes));
      mean->stream(&Outline::dropped, 1, filling(*dropped, &FlatState::write));
      snapshot.history.clear();
      for (TensorSnapshot& tensor : snapshot.tensors) {
        tensor.history.clear();
        tensor.shaping.clear();
      }
    }
  } catch (const Error& error) {
    fail(error.code(), "the checkpoint was verified, but is only partly loaded: ", error.what());
  }
  return resumed;
}

}  // namespace

std::optional<Resumed> load(Transport& transport, const std::filesystem::path& directory, Snapshot& snapshot,
                            Target& target) {
  const std::vector<SavedFile> files = find_and_verify(transport, directory, snapshot);
  if (files.empty()) return std::nullopt;
  return resume(transport, files, snapshot, target);
}

Restored restore(Transport& transport, std::span<const std::span<const std::byte>> states, Snapshot& snapshot,
                 Target& target) {
  const std::vector<SavedFile> files = verify_states(transport, states, snapshot);
  return {resume(transport, files, snapshot, target),
          static_cast<std::int64_t>(files.front().outline.save.generation) - 1};
}

}  // namespace gradwire::checkpoint
