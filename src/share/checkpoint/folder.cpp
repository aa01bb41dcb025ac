#include "share/checkpoint/folder.hpp"

#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <iomanip>
#include <locale>
#include <optional>

#include "core/fail.hpp"
#include "memory/file.hpp"

namespace gradwire::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Takes `lead` and the number after it off the front of `text`.
template <class Number>
bool take(std::string_view& text, std::string_view lead, Number& number, int base = 10) {
  if (!text.starts_with(lead)) return false;
  text.remove_prefix(lead.size());
  const char* first = text.data();
  const auto [end, error] = std::from_chars(first, first + text.size(), number, base);
  text.remove_prefix(end - first);
  return error == std::errc{};
}

std::optional<Entry> parse_name(const fs::path& path) {
  const std::string name = path.filename().string();
  const bool hidden = name.starts_with('.');
  Entry entry{.path = path};
  SaveId& save = entry.save;
  std::string_view rest = name;
  if (!take(rest, hidden ? ".sharer-" : "sharer-", save.generation) || !take(rest, "-", save.random, 16) ||
      !take(rest, "-rank", entry.rank) || !take(rest, "of", save.ranks)) {
    return std::nullopt;
  }
  if (save.generation > max_generation || entry.rank < 0 || entry.rank >= save.ranks ||
      save.ranks > max_ranks) {
    return std::nullopt;
  }
  for (const Stage stage : {Stage::pending, Stage::committed}) {
    entry.stage = stage;
    if (name == file_name(save, entry.rank, stage)) return entry;
  }
  entry.stage = Stage::partial;
  const std::string lead = concat('.', file_name(save, entry.rank, Stage::pending), '.');
  if (name.starts_with(lead) && name.ends_with(".partial")) return entry;
  return std::nullopt;
}

}  // namespace

std::string file_name(const SaveId& save, int rank, Stage stage) {
  std::ostringstream name;
  name.imbue(std::locale::classic());  // The application's locale might group the digits.
  name << "sharer-" << std::setfill('0') << std::setw(6) << save.generation << '-' << std::hex
       << std::setw(16) << save.random << std::dec << "-rank" << rank << "of" << save.ranks
       << (stage == Stage::committed ? ".gwc" : ".pending");
  return name.str();
}

std::vector<Entry> list_folder(const fs::path& folder) {
  if (folder.empty()) fail(ErrorCode::invalid_argument, "the name of the checkpoint folder is empty");
  std::vector<Entry> entries;
  std::error_code error;
  fs::directory_iterator next(folder, error);
  if (error == std::errc::no_such_file_or_directory) {
    // A link that leads nowhere is more likely a missing mount than a new job.
    if (!fs::is_symlink((folder / "").parent_path(), error)) return entries;
    fail(ErrorCode::io, "cannot read the folder '", folder.string(), "': it is a link to nothing");
  }
  for (; !error && next != fs::directory_iterator(); next.increment(error)) {
    if (auto entry = parse_name(next->path())) entries.push_back(std::move(*entry));
  }
  if (error) fail(ErrorCode::io, "cannot read the folder '", folder.string(), "': ", error.message());
  return entries;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::path partial = ".";
  for (const fs::path& name : folder) {
    const fs::path parent = partial;
    partial /= name;
    if (fs::is_directory(partial, error)) continue;
    fs::create_directory(partial, error);
    if (!error) error = detail::sync_folder(parent);
    if (error) fail(ErrorCode::io, "cannot make the folder '", folder.string(), "': ", error.message());
  }
}

void rename_file(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (!error) error = detail::sync_folder(to.parent_path());
  if (error) fail(ErrorCode::io, "cannot rename '", from.string(), "': ", error.message());
}

std::error_code remove_file(const fs::path& path) {
  // We make no folders, so one with such a name is not ours.
  if (unlink(path.c_str()) == 0 || errno == ENOENT || errno == ESTALE || errno == EISDIR) return {};
  return {errno, std::generic_category()};
}

}  // namespace gradwire::checkpoint
