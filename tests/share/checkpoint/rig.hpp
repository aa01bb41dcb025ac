#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "share/checkpoint/checkpoint.hpp"
#include "support/ranks.hpp"
#include "support/temporary_folder.hpp"

namespace gradwire::test {

namespace fs = std::filesystem;
using Bytes = std::vector<std::byte>;

[[nodiscard]] Bytes bytes_of(std::string_view text);
[[nodiscard]] Bytes contents_of(const fs::path& file);
void overwrite(const fs::path& file, const Bytes& contents);
[[nodiscard]] std::set<fs::path> files_in(const fs::path& folder);
/// The one file in `folder` that this rank saved.
[[nodiscard]] fs::path file_of(const fs::path& folder, int rank);

/// Collective. Runs `work` on rank 0 while the others wait.
void on_first_rank(Transport& transport, const std::function<void()>& work);

/// Ranks as threads on the CPU, whatever the test's own are.
void on_threads(int ranks, const RankBody& body);

class FolderTest : public RanksTest {
 protected:
  using Body = std::function<void(const std::shared_ptr<Transport>&, Stream, const fs::path&)>;

  /// Like on_ranks, with an empty folder that all ranks share.
  static void in_folder(const Body& body);
};

/// A Snapshot whose numbers follow from a version and a rank, so that any rank can tell what another saved.
class KnownState {
 public:
  static constexpr std::int64_t default_elements = 1000;

  /// Three tensors, not in the order of their names: "w" of `elements`, "empty", and "b" of 7.
  KnownState(Device device, int version, int rank, std::int64_t elements = default_elements);
  KnownState(const Transport& transport, int version, std::int64_t elements = default_elements)
      : KnownState(transport.device(), version, transport.rank(), elements) {}

  /// Collective, as is load.
  void save(Transport& transport, const fs::path& folder) const;
  /// The attachment is replaced too.
  std::optional<Resumed> load(Transport& transport, const fs::path& folder);

  /// The residuals of "w" and "b", then their dropped vectors.
  [[nodiscard]] std::vector<float> values() const { return download(buffer_.view(), nullptr); }
  [[nodiscard]] bool equals(const KnownState& other) const;

  Snapshot snapshot;
  Bytes attachment;

 private:
  Buffer buffer_;
};

/// Collective. The version of the state that `folder` gives back exactly, up to `newest`, or 0 for none.
[[nodiscard]] int version_in(Transport& transport, const fs::path& folder, int newest,
                             std::int64_t elements = KnownState::default_elements);

}  // namespace gradwire::test
