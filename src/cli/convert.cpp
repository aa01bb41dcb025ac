#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/float_input.hpp"
#include "cli/paths.hpp"
#include "cli/watchdog.hpp"
#include "gradwire/array_file.hpp"

namespace gradwire::cli {
namespace {

/// The names of an enum's values, from the first to `last`.
template <class Enum>
std::vector<std::string> names_up_to(Enum last) {
  std::vector<std::string> names;
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    names.emplace_back(name_of(static_cast<Enum>(value)));
  }
  return names;
}

/// The value that a flag has named, or `otherwise` if the flag was not given.
template <class Enum>
Enum chosen(const std::string& name, const std::vector<std::string>& names, Enum otherwise) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? otherwise : static_cast<Enum>(found - names.begin());
}

void pass_elements(ArrayReader& input, ArrayWriter& output, DType dtype) {
  constexpr std::int64_t chunk_elements = 1 << 18;
  const Buffer chunk(Device::cpu(), dtype, std::min(chunk_elements, input.size()));
  for (std::int64_t done = 0; done < input.size(); done += chunk_elements) {
    const View piece = chunk.view().slice(0, std::min(chunk_elements, input.size() - done));
    input.read(done, piece, nullptr);
    output.append(piece, nullptr);
  }
}

class Convert final : public Tool {
 public:
  [[nodiscard]] Help help() const override {
    return {"convert", "Convert an array between .npy and ND4J's streams, or to another type",
            "gradwire convert coefficients.bin weights.npy\n"
            "gradwire convert weights.npy weights.bin --dtype bfloat16"};
  }

  void declare(Flags& flags) override {
    flags.required_text("IN", "FILE", input_, "A .npy array, or an ND4J array or buffer stream");
    flags.required_text("OUT", "FILE", output_, "The file to write");
    flags.choice("--format", format_, formats_,
                 "OUT's format [default: npy for .npy, nd4j for .bin and .nd4j]");
    flags.choice("--dtype", dtype_, dtypes_, "Round each element's value to this type [default: IN's]");
    declare_read_options(flags, read_options_);
  }

  void run_alone(Report& report) override {
    ArrayReader input(input_, read_options_);
    require_separate(output_, input_);
    const ArrayFormat format = output_format();
    const DType dtype = chosen(dtype_, dtypes_, input.dtype());
    if (format == ArrayFormat::npy && dtype == DType::bfloat16) {
      refuse(fmt::format("cannot write '{}': .npy has no bfloat16; give --dtype float32", output_));
    }
    ArrayWriter output(output_, input.shape(), dtype, format);
    pass_elements(input, output, dtype);
    output.commit();
    if (may_hide_bfloat16(input.dtype()) && is_real_float(dtype)) {
      write_line(fmt::format(
          "the {} elements were taken as whole numbers. If they are a view of bfloat16, give --as-bfloat16",
          name_of(input.dtype())));
    }

    report.json() = {{"input_format", name_of(input.format())},
                     {"input_dtype", name_of(input.dtype())},
                     {"format", name_of(format)},
                     {"dtype", name_of(dtype)},
                     {"shape", input.shape()},
                     {"elements", input.size()}};
    report.add_facts({{"input", fmt::format("{}, {}", name_of(input.format()), name_of(input.dtype()))},
                      {"output", fmt::format("{}, {}", name_of(format), name_of(dtype))},
                      {"shape", fmt::format("({})", fmt::join(input.shape(), ", "))},
                      {"elements", std::to_string(input.size())}});
  }

 private:
  [[nodiscard]] ArrayFormat output_format() const {
    try {
      return format_.empty() ? format_for(output_) : chosen(format_, formats_, ArrayFormat{});
    } catch (const Error& error) {
      refuse(fmt::format("{}, or give --format", error.what()));
    }
  }

  std::vector<std::string> formats_ = names_up_to(ArrayFormat::nd4j32_buffer);
  std::vector<std::string> dtypes_ = names_up_to(DType::complex128);
  std::string input_;
  std::string output_;
  std::string format_;
  std::string dtype_;
  ArrayReadOptions read_options_;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<Convert>(); }

}  // namespace gradwire::cli
