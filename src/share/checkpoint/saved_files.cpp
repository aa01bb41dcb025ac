#include "share/checkpoint/saved_files.hpp"

#include <algorithm>
#include <set>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "memory/file.hpp"
#include "share/checkpoint/folder.hpp"
#include "share/checkpoint/index.hpp"

namespace gradwire::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int nobody = -1;

/// Gives two saves, so that a tie shows. SaveId{} fills the places that are left.
std::vector<SaveId> two_newest(const std::vector<SaveId>& saves) {
  const std::set<SaveId> distinct(saves.begin(), saves.end());
  std::vector<SaveId> newest(distinct.rbegin(), distinct.rend());
  newest.resize(2);
  return newest;
}

/// Collective. The result has no ranks if no save was committed.
SaveId newest_committed(Transport& transport, const fs::path& directory, const std::vector<Entry>& entries) {
  std::vector<SaveId> mine;
  for (const Entry& entry : entries) {
    if (entry.stage == Stage::committed) mine.push_back(entry.save);
  }
  const std::vector<SaveId> newest = two_newest(comm::gather_records(transport, two_newest(mine)));
  if (newest[1].ranks > 0 && newest[1].generation == newest[0].generation) {
    comm::succeed_or_fail_together(transport, [&] {
      fail(ErrorCode::mismatch, "'", directory.string(),
           "' holds two checkpoints of one generation, such as ", file_name(newest[0], 0, Stage::committed),
           " and ", file_name(newest[1], 0, Stage::committed), "; remove the files of one");
    });
  }
  return newest[0];
}

/// Collective. A rank reads its own file if it can. Any other goes to the least busy rank that sees it.
void choose_readers(Transport& transport, std::vector<SavedFile>& files) {
  std::vector<std::uint8_t> mine((files.size() + 7) / 8);
  for (std::size_t file = 0; file < files.size(); ++file) {
    if (!files[file].path.empty() || !files[file].memory.empty()) mine[file / 8] |= 1U << (file % 8);
  }
  const std::vector<std::uint8_t> all = comm::gather_records(transport, mine);
  const auto sees = [&](int rank, int file) {
    return ((all[(rank * mine.size()) + (file / 8)] >> (file % 8)) & 1U) != 0;
  };

  const int ranks = transport.ranks();
  std::vector<int> load(ranks);
  for (int file = 0; file < std::ssize(files); ++file) {
    files[file].reader = file < ranks && sees(file, file) ? file : nobody;
    if (files[file].reader != nobody) ++load[file];
  }
  for (int file = 0; file < std::ssize(files); ++file) {
    int& reader = files[file].reader;
    if (reader != nobody) continue;
    for (int rank = 0; rank < ranks; ++rank) {
      if (sees(rank, file) && (reader == nobody || load[rank] < load[reader])) reader = rank;
    }
    if (reader != nobody) ++load[reader];
  }
}

void require_all_seen(const std::vector<SavedFile>& files, const SaveId& save, const fs::path& directory) {
  const auto first = std::ranges::find(files, nobody, &SavedFile::reader);
  if (first == files.end()) return;
  const fs::path path =
      directory / file_name(save, static_cast<int>(first - files.begin()), Stage::committed);
  fail(ErrorCode::io, "the checkpoint was complete, but has lost ",
       std::ranges::count(files, nobody, &SavedFile::reader), " of its ", files.size(),
       " files: no rank can see '", path.string(), "'");
}

void describe(SavedFile& file, const Outline& outline, const Snapshot& index) {
  file.outline = outline;
  for (const TensorSnapshot& tensor : index.tensors) file.usual_factors.push_back(tensor.usual_factor);
}

void verify(SavedFile& saved, const SaveId& save, int rank, const Snapshot& snapshot) {
  const InputFile file(saved.path);
  const Source source{concat("'", saved.path.string(), "'"), file.bytes(),
                      [&](std::int64_t offset, std::span<std::byte> target) { file.read(offset, target); }};
  const auto [outline, index] = verify_file(source);
  if (outline.save != save || outline.rank != rank) {
    fail(ErrorCode::bad_message, source.name, " is another file under this name: it was saved as ",
         file_name(outline.save, outline.rank, Stage::committed));
  }
  require_resumable(index, snapshot, source.name);
  describe(saved, outline, index);
}

/// Collective.
void share_outlines(Transport& transport, std::vector<SavedFile>& files) {
  std::vector<std::size_t> load(transport.ranks());
  std::vector<Outline> mine;
  for (const SavedFile& file : files) {
    ++load[file.reader];
    if (file.reader == transport.rank()) mine.push_back(file.outline);
  }
  mine.resize(std::ranges::max(load));
  for (const Outline& outline : comm::gather_records(transport, mine)) {
    if (outline.save.ranks > 0) files[outline.rank].outline = outline;
  }
}

}  // namespace

void SavedFile::read(std::int64_t offset, std::span<std::byte> target) const {
  if (memory.empty()) {
    InputFile(path).read(offset, target);
  } else {
    std::ranges::copy(memory.subspan(offset, target.size()), target.begin());
  }
}

std::vector<SavedFile> find_and_verify(Transport& transport, const fs::path& directory,
                                       const Snapshot& snapshot) {
  std::vector<Entry> entries;
  comm::succeed_or_fail_together(transport, [&] { entries = list_folder(directory); });
  const SaveId save = newest_committed(transport, directory, entries);
  std::vector<SavedFile> files(save.ranks);
  if (files.empty()) return files;

  for (const Entry& entry : entries) {
    if (entry.save != save || entry.stage == Stage::partial) continue;
    fs::path& path = files[entry.rank].path;
    if (path.empty() || entry.stage == Stage::committed) path = entry.path;
  }
  choose_readers(transport, files);
  comm::succeed_or_fail_together(transport, [&] {
    require_all_seen(files, save, directory);
    for (int rank = 0; rank < save.ranks; ++rank) {
      SavedFile& file = files[rank];
      if (file.reader == transport.rank()) verify(file, save, rank, snapshot);
    }
  });
  share_outlines(transport, files);
  return files;
}

std::vector<SavedFile> verify_states(Transport& transport, std::span<const std::span<const std::byte>> states,
                                     const Snapshot& snapshot) {
  std::vector<SavedFile> mine;
  std::vector<SaveId> saves;
  comm::succeed_or_fail_together(transport, [&] {
    for (const std::span<const std::byte> state : states) {
      SavedFile& file = mine.emplace_back(SavedFile{.memory = state});
      const Source source{
          concat("state ", saves.size()), std::ssize(state),
          [&](std::int64_t offset, std::span<std::byte> target) { file.read(offset, target); }};
      const auto [outline, index] = verify_file(source);
      require_resumable(index, snapshot, source.name);
      describe(file, outline, index);
      saves.push_back(outline.save);
    }
  });
  const std::vector<SaveId> newest = two_newest(comm::gather_records(transport, two_newest(saves)));
  if (newest[0].ranks == 0) fail(ErrorCode::invalid_argument, "no rank was given a state");
  if (newest[1].ranks > 0) {
    fail(ErrorCode::mismatch, "the states were not taken together: one is from step ",
         newest[0].generation - 1, " of ", newest[0].ranks, " ranks, and one from step ",
         newest[1].generation - 1, " of ", newest[1].ranks);
  }

  std::vector<SavedFile> files(newest[0].ranks);
  for (const SavedFile& file : mine) files[file.outline.rank] = file;
  choose_readers(transport, files);
  if (const auto missing = std::ranges::find(files, nobody, &SavedFile::reader); missing != files.end()) {
    fail(ErrorCode::mismatch, "no rank was given the state of rank ", missing - files.begin(), " of ",
         files.size(), "; each rank has a residual of its own, so all are needed");
  }
  share_outlines(transport, files);
  return files;
}

}  // namespace gradwire::checkpoint
