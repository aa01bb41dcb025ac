#include <algorithm>
#include <exception>
#include <random>
#include <set>
#include <tuple>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "memory/file.hpp"
#include "share/checkpoint/checkpoint.hpp"
#include "share/checkpoint/folder.hpp"
#include "share/checkpoint/index.hpp"

namespace gradwire::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Throws unless this job could resume from the file, since a save is about to replace it. Returns false if
/// the file is too damaged to tell.
bool require_replaceable(const fs::path& path, const Snapshot& snapshot) {
  const InputFile file(path);
  const Source source{concat("'", path.string(), "'"), file.bytes(),
                      [&](std::int64_t offset, std::span<std::byte> target) { file.read(offset, target); }};
  try {
    require_resumable(read_index(source), snapshot, source.name);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::bad_message && !has_other_version(source)) return false;
    fail(error.code(), "saving here would remove another checkpoint, so use another folder: ", error.what());
  }
  return true;
}

/// Collective. Checks one file of each save up to the generation `committed`.
void require_replaceable(Transport& transport, const std::vector<Entry>& entries, std::uint64_t committed,
                         const Snapshot& snapshot) {
  comm::succeed_or_fail_together(transport, [&] {
    std::set<SaveId> checked;
    for (const Entry& entry : entries) {
      if (entry.stage == Stage::partial || entry.save.generation > committed) continue;
      if (checked.contains(entry.save) || !fs::is_regular_file(entry.path)) continue;
      if (require_replaceable(entry.path, snapshot)) checked.insert(entry.save);
    }
  });
}

/// Collective. Makes the folder, and names a save that is newer than any that a rank can see. What killed
/// saves have left since the last whole one is removed first, or it could take the room that this one needs.
SaveId begin_save(Transport& transport, const fs::path& directory, const Snapshot& snapshot) {
  SaveId mine{.generation = 1, .ranks = transport.ranks()};
  std::uint64_t committed = 0;
  std::vector<Entry> entries;
  comm::succeed_or_fail_together(transport, [&] {
    entries = list_folder(directory);
    for (const Entry& entry : entries) {
      if (entry.save.generation == max_generation) {
        fail(ErrorCode::io, "no generation can follow that of '", entry.path.string(), "'");
      }
      mine.generation = std::max(mine.generation, entry.save.generation + 1);
      if (entry.stage == Stage::committed) committed = std::max(committed, entry.save.generation);
    }
    make_folder(directory);
  });
  committed = std::ranges::max(comm::gather_records(transport, committed));
  require_replaceable(transport, entries, committed, snapshot);
  for (const Entry& entry : entries) {
    // A file that stays is named in the error when the older files are removed.
    if (entry.save.generation > committed) std::ignore = remove_file(entry.path);
  }
  std::random_device random;
  mine.random = std::uniform_int_distribution<std::uint64_t>()(random);
  return std::ranges::max(comm::gather_records(transport, mine));
}

/// Collective. Runs `write`, which makes the file `path`. If that fails on any rank, all remove theirs.
void write_all_or_none(Transport& transport, const fs::path& path, const std::function<void()>& write) {
  std::exception_ptr failure;
  try {
    write();
  } catch (...) {
    failure = std::current_exception();
  }
  // If this collective fails the file must stay: another rank may have seen it succeed, and committed.
  const std::vector<int> failed = comm::gather_records(transport, failure ? 1 : 0);
  if (std::ranges::max(failed) == 0) return;
  std::ignore = remove_file(path);  // If it stays, it is a leftover like any other.
  comm::succeed_or_fail_together(transport, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

/// Collective. Ranks first take a share each, so that in a shared folder they do not all try every file.
void remove_older(Transport& transport, const fs::path& directory, const SaveId& save) {
  for (const int sharers : {transport.ranks(), 1}) {
    comm::succeed_or_fail_together(transport, [&] {
      for (const Entry& entry : list_folder(directory)) {
        if (entry.save.generation >= save.generation) continue;
        if (entry.rank % sharers != transport.rank() % sharers) continue;
        if (const std::error_code error = remove_file(entry.path)) {
          fail(ErrorCode::io, "the checkpoint is saved, but cannot remove the older '", entry.path.string(),
               "': ", error.message());
        }
      }
    });
  }
}

}  // namespace

void save(Transport& transport, const fs::path& directory, const Snapshot& snapshot,
          std::span<const std::byte> attachment) {
  if (transport.ranks() > max_ranks) {
    fail(ErrorCode::invalid_argument, "a checkpoint holds at most ", max_ranks, " ranks");
  }
  const SaveId id = begin_save(transport, directory, snapshot);
  const int rank = transport.rank();
  const fs::path pending = directory / file_name(id, rank, Stage::pending);
  write_all_or_none(transport, pending, [&] {
    StagedFile file(pending, file_bytes(snapshot, attachment.size()));
    write_file(id, rank, snapshot, attachment, [&](std::span<const std::byte> data) { file.append(data); });
    file.commit();
  });
  comm::succeed_or_fail_together(
      transport, [&] { rename_file(pending, directory / file_name(id, rank, Stage::committed)); });
  remove_older(transport, directory, id);
}

std::vector<std::byte> state(const Transport& transport, std::int64_t steps, const Snapshot& snapshot) {
  std::vector<std::byte> bytes;
  bytes.reserve(file_bytes(snapshot, 0));
  write_file({.generation = static_cast<std::uint64_t>(steps) + 1, .ranks = transport.ranks()},
             transport.rank(), snapshot, {},
             [&](std::span<const std::byte> data) { bytes.insert(bytes.end(), data.begin(), data.end()); });
  return bytes;
}

}  // namespace gradwire::checkpoint
