#include "share/checkpoint/rig.hpp"

#include <array>
#include <fstream>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "memory/file.hpp"

namespace gradwire::test {

Bytes bytes_of(std::string_view text) {
  const auto bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

Bytes contents_of(const fs::path& file) {
  const InputFile input(file);
  Bytes contents(input.bytes());
  input.read(0, contents);
  return contents;
}

void overwrite(const fs::path& file, const Bytes& contents) {
  std::ofstream output(file, std::ios::binary);
  output.exceptions(std::ios::failbit | std::ios::badbit);
  output.write(reinterpret_cast<const char*>(contents.data()), std::ssize(contents)).flush();
}

std::set<fs::path> files_in(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

fs::path file_of(const fs::path& folder, int rank) {
  std::set<fs::path> files = files_in(folder);
  std::erase_if(files, [&](const fs::path& file) {
    return file.filename().string().find(concat("-rank", rank, "of")) == std::string::npos;
  });
  if (files.size() != 1)
    throw std::runtime_error(concat(folder, " has ", files.size(), " files of rank ", rank));
  return *files.begin();
}

void on_first_rank(Transport& transport, const std::function<void()>& work) {
  static_cast<void>(comm::gather_records(transport, 0));
  if (transport.rank() == 0) work();
  static_cast<void>(comm::gather_records(transport, 0));
}

void on_threads(int ranks, const RankBody& body) {
  run_threads(in_process_transports(ranks, {Device::cpu(), test_timeout}), body);
}

void FolderTest::in_folder(const Body& body) {
  on_ranks([&](const std::shared_ptr<Transport>& transport, Stream stream) {
    std::optional<TemporaryFolder> scratch;
    std::array<char, 512> name{};
    if (transport->rank() == 0) scratch.emplace().path.string().copy(name.data(), name.size() - 1);
    body(transport, stream, comm::gather_records(*transport, name).front().data());
    on_first_rank(*transport, [&] { scratch.reset(); });
  });
}

KnownState::KnownState(Device device, int version, int rank, std::int64_t elements)
    : snapshot{.codec = "native", .arrangement = concat("as rank ", rank)},
      attachment(bytes_of(concat("version ", version, " of rank ", rank))) {
  std::vector<float> numbers(2 * (elements + 7));
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    numbers[index] =
        (static_cast<float>((index * (rank + 1)) % 1021) / 8) - static_cast<float>(version + rank);
  }
  buffer_ = upload(numbers, device);
  const auto mark = static_cast<std::uint32_t>((version * 100) + rank);
  snapshot.history = {mark, 0xFFFFFFFFU};
  std::int64_t start = 0;
  for (const TensorSpec& tensor : {TensorSpec{"w", elements}, {"empty", 0}, {"b", 7}}) {
    snapshot.tensors.push_back({tensor.name,
                                tensor.elements,
                                buffer_.view().slice(start, tensor.elements),
                                buffer_.view().slice(start + elements + 7, tensor.elements),
                                {0, tensor.elements},
                                std::vector<std::uint32_t>(tensor.elements % 4, mark + tensor.name[0])});
    start += tensor.elements;
  }
}

void KnownState::save(Transport& transport, const fs::path& folder) const {
  checkpoint::save(transport, folder, snapshot, attachment);
}

std::optional<Resumed> KnownState::load(Transport& transport, const fs::path& folder) {
  checkpoint::Target target;
  auto resumed = checkpoint::load(transport, folder, snapshot, target);
  if (resumed) attachment = resumed->attachment;
  return resumed;
}

bool KnownState::equals(const KnownState& other) const {
  return values() == other.values() && attachment == other.attachment &&
         snapshot.history == other.snapshot.history &&
         std::ranges::equal(snapshot.tensors, other.snapshot.tensors, {}, &TensorSnapshot::history,
                            &TensorSnapshot::history);
}

int version_in(Transport& transport, const fs::path& folder, int newest, std::int64_t elements) {
  KnownState state(transport, 0, elements);
  const std::optional<Resumed> resumed = state.load(transport, folder);
  int version = resumed ? newest : 0;
  while (version >= 0 && !state.equals(KnownState(transport, version, elements))) --version;
  EXPECT_GE(version, resumed ? 1 : 0) << "it is no state that was saved";
  EXPECT_THAT(comm::gather_records(transport, version), testing::Each(version));
  return version;
}

}  // namespace gradwire::test
