// Usage: fuzz_seeds FOLDER. Writes valid inputs for each target into FOLDER/TARGET/.

#include <array>
#include <fstream>
#include <iostream>

#include "cli/message/encoder.hpp"
#include "cli/message/file.hpp"
#include "fuzz/native_prefix.hpp"
#include "support/gradients.hpp"

namespace gradwire::fuzz {
namespace {

namespace fs = std::filesystem;

class Seeds {
 public:
  explicit Seeds(fs::path folder) : folder_(std::move(folder)) {}

  fs::path next(const char* target) {
    fs::create_directories(folder_ / target);
    return folder_ / target / ("seed-" + std::to_string(count_++));
  }

  void add(const char* target, const cli::Message& message) {
    StagedFile file(next(target), cli::file_bytes(message));
    cli::write_message(message, file);
    file.commit();
  }

  void add(const char* target, const std::string& bytes) {
    std::ofstream file(next(target), std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file << bytes << std::flush;
  }

  [[nodiscard]] fs::path scratch() const { return folder_ / "array.npy"; }

 private:
  fs::path folder_;
  int count_ = 0;
};

void add_arrays(Seeds& seeds) {
  for (const std::string type : {"<f2", ">f2", "<f4", ">f4", "<f8", ">f8"}) {
    for (const char version : {'\1', '\2'}) {
      const std::string text = "{'descr': '" + type +
                               "', 'fortran_order': " + (version == 1 ? "True" : "False") +
                               ", 'shape': (2, 3, 2), }\n";
      std::string file = std::string("\x93NUMPY") + version + '\0' + static_cast<char>(text.size());
      file.append(version == 1 ? 1 : 3, '\0')
          .append(text)
          .append(12 * static_cast<std::size_t>(type[2] - '0'), '?');
      seeds.add("array_file", file);
    }
  }
}

/// Arrays of shape (2, 3) with the header of ND4J 0.4, which gradwire does not write.
void add_old_nd4j_arrays(Seeds& seeds) {
  using namespace std::string_literals;
  const std::string shape = "\0\0\0\2\0\0\0\2\0\0\0\3\0\0\0\1\0\0\0\2"s;
  seeds.add("array_file", shape + "\0\5float\0\4real\0\4HEAP\0\0\0\6\0\5FLOAT"s + std::string(24, '?'));
  seeds.add("array_file", shape + "\0\6double\0\4real"s + std::string(48, '?'));
}

void add_written_arrays(Seeds& seeds) {
  const auto add = [&](ArrayFormat format, DType dtype, const cli::Shape& shape) {
    ArrayWriter writer(seeds.next("array_file"), shape, dtype, format);
    writer.append(Buffer::zeros(Device::cpu(), dtype, cli::tensors_for(shape).front().elements).view(),
                  nullptr);
    writer.commit();
  };
  for (const cli::Shape& shape : {cli::Shape{}, {0, 3}, {2, 1, 3, 2}}) {
    for (const DType dtype : {DType::boolean, DType::int64, DType::complex64})
      add(ArrayFormat::npy, dtype, shape);
    for (const DType dtype : {DType::boolean, DType::uint64, DType::bfloat16})
      add(ArrayFormat::nd4j, dtype, shape);
    add(ArrayFormat::nd4j_buffer, DType::int64, shape);
    add(ArrayFormat::nd4j32, DType::float64, shape);
    add(ArrayFormat::nd4j32_buffer, DType::int32, shape);
  }
}

void add_files(Seeds& seeds, test::Pattern pattern, const cli::Shape& shape) {
  const auto size = static_cast<std::size_t>(cli::tensors_for(shape).front().elements);
  const std::vector<float> values = test::GradientSource(pattern, size, 1).next(size);
  save(seeds.scratch(), view_of(values), shape, nullptr);

  ArrayReader array(seeds.scratch());
  seeds.add("native_file", cli::encode_to_budget(array, 1, 1).message);
  seeds.add("native_file", cli::encode_to_threshold(array, 0.25, 1).message);
  for (const nd4j::Format format : {nd4j::Format::threshold, nd4j::Format::bitmap}) {
    const cli::Message message = cli::encode_nd4j(array, {.format = format, .threshold = 2}, 1).message;
    seeds.add("nd4j_message", message);
    if (size < 100) seeds.add("native_file", message);
  }
}

/// `count` messages of one step, as from so many ranks.
void add_native_messages(Seeds& seeds, test::Pattern pattern, const NativePrefix& prefix, unsigned count) {
  std::string bytes(reinterpret_cast<const char*>(&prefix), sizeof prefix);
  for (unsigned rank = 0; rank < count; ++rank) {
    test::GradientSource source(pattern, prefix.lengths[0] + prefix.lengths[1], rank);
    const std::array gradients{source.next(prefix.lengths[0]), source.next(prefix.lengths[1])};
    Codec codec(Device::cpu(), prefix.tensors(DType::float32), {.bits = prefix.bits(), .threads = 1});
    const Buffer message(Device::cpu(), DType::uint8, codec.message_bytes());
    codec.encode(std::array{view_of(gradients[0]), view_of(gradients[1])}, message.view(), nullptr);
    bytes.append(static_cast<const char*>(message.view().data), message.view().bytes());
  }
  seeds.add("native_message", bytes);
}

void add_checkpoints(Seeds& seeds) {
  for (const auto& sample : fs::recursive_directory_iterator(GRADWIRE_CHECKPOINT_SAMPLES)) {
    if (sample.path().extension() != ".gwc") continue;
    fs::copy_file(sample, seeds.next("checkpoint"), fs::copy_options::overwrite_existing);
  }
}

void write_seeds(const fs::path& folder) {
  fs::create_directories(folder);
  Seeds seeds(folder);
  add_arrays(seeds);
  add_old_nd4j_arrays(seeds);
  add_written_arrays(seeds);
  add_checkpoints(seeds);
  for (const test::Pattern pattern :
       {test::Pattern::gaussian, test::Pattern::heavy_tailed, test::Pattern::mostly_zero}) {
    for (const cli::Shape& shape : {cli::Shape{}, {0, 3}, {4, 8}, {1100}, {3, 3000}})
      add_files(seeds, pattern, shape);
    add_native_messages(seeds, pattern, {{1100, 3}, 7, 0}, 1);
    add_native_messages(seeds, pattern, {{4100, 0}, 31, 1}, 2);
    add_native_messages(seeds, pattern, {{2048, 1030}, 63, 2}, 1);
    add_native_messages(seeds, pattern, {{0, 21000}, 1, 0}, 2);
  }
  fs::remove(seeds.scratch());
}

}  // namespace
}  // namespace gradwire::fuzz

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("usage: fuzz_seeds FOLDER");
    gradwire::fuzz::write_seeds(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
