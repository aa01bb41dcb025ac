// encode, decode and inspect.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/float_input.hpp"
#include "cli/host.hpp"
#include "cli/message/encoder.hpp"
#include "cli/message/file.hpp"
#include "cli/paths.hpp"

namespace gradwire::cli {
namespace {

constexpr const char* native_name = "native";
constexpr const char* list_name = "nd4j-threshold";
constexpr const char* bitmap_name = "nd4j-bitmap";

/// Half of the codec's least and greatest step.
constexpr double min_native_threshold = 0x1p-121;
constexpr double max_native_threshold = 0x1p125;

int threads() {
  const std::string cpus = allowed_cpus();
  return threads_for(core_share(cpus, std::array{cpus}));
}

/// The double with the shortest decimal form that names this float32: 0.001, not 0.0010000000474974513.
double shortest(double value) { return Json::parse(fmt::format("{}", static_cast<float>(value))); }

void add_details(const MessageInfo& info, const Message& message, Json& json) {
  json["bits"] = message.bits();
  json["slot_fill"] = info.slot_fill;
  json["smallest_step_size"] = shortest(info.smallest_step_size);
  json["largest_step_size"] = shortest(info.largest_step_size);
  json["largest_level"] = info.largest_level;
  json["entropy_bits"] = info.entropy_bits;
}

void add_details(const nd4j::MessageInfo& info, const Message& /*message*/, Json& json) {
  json["threshold"] = shortest(info.threshold);
  json["negative"] = info.negative;
  json["half_steps"] = info.half_steps;
}

const char* format_name(const Message& message) {
  if (message.is_native()) return native_name;
  return std::get<nd4j::MessageInfo>(message.info()).format == nd4j::Format::bitmap ? bitmap_name : list_name;
}

/// The keys that all three commands report. A share of no elements is null.
void describe(const Message& message, Json& json) {
  const auto elements = static_cast<double>(message.elements());
  const std::int64_t entries = std::visit([](const auto& info) { return info.entries; }, message.info());
  const auto per_element = [&](std::int64_t count) {
    return elements > 0 ? Json(static_cast<double>(count) / elements) : Json();
  };
  json["format"] = format_name(message);
  json["shape"] = message.shape();
  json["elements"] = message.elements();
  json["entries"] = entries;
  json["density"] = per_element(entries);
  json["bytes"] = file_bytes(message);
  json["bits_per_element"] = per_element(8 * file_bytes(message));
  std::visit([&](const auto& info) { add_details(info, message, json); }, message.info());
}

std::string text_of(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_array()) return fmt::format("({})", fmt::join(value.get<Shape>(), ", "));
  if (value.is_number_float()) return fmt::format("{:.6g}", value.get<double>());
  return value.is_null() ? "-" : value.dump();
}

/// The table has a row for each key of the JSON.
void tabulate(Report& report) {
  std::vector<Row> facts;
  for (const auto& [key, value] : report.json().items()) {
    Row& row = facts.emplace_back(Row{key, text_of(value)});
    std::ranges::replace(row.front(), '_', ' ');
  }
  report.add_facts(facts);
}

class Encode final : public Tool {
 public:
  [[nodiscard]] Help help() const override {
    return {"encode", "Compress an array into a message file",
            "gradwire encode grad.npy grad.gw --bits 0.5 --residual rest.npy\n"
            "gradwire encode grad.npy grad.nd4j --format nd4j-threshold --threshold 1e-3"};
  }

  void declare(Flags& flags) override {
    flags.required_text("IN", "FILE", input_, "A floating-point array: .npy, or an ND4J stream");
    flags.required_text("OUT", "FILE", output_, "The message file to write");
    flags.choice("--format", format_, {native_name, list_name, bitmap_name}, "The message's format");
    flags.number("--bits", bits_, min_bits, max_bits,
                 fmt::format("Native only: bits per element, {} to {} [default: {}]", min_bits, max_bits,
                             CodecOptions{}.bits));
    flags.number("--threshold", threshold_, double{std::numeric_limits<float>::min()},
                 double{std::numeric_limits<float>::max()},
                 "Smaller elements send nothing. In place of --bits; the ND4J formats need it");
    flags.integer("--limit", limit_, 0, nd4j::max_elements, "nd4j-threshold only: the most entries to send");
    flags.text("--residual", "FILE", residual_, "Write what was not sent to this .npy file");
    declare_read_options(flags, read_options_);
  }

  void check_flags() const override {
    if (bits_ && threshold_) refuse("give --bits or --threshold, not both");
    if (limit_ && format_ != list_name) refuse(fmt::format("--limit needs --format {}", list_name));
    if (format_ != native_name) {
      if (bits_) refuse(fmt::format("--format {} takes --threshold, not --bits", format_));
      if (!threshold_) refuse(fmt::format("--format {} needs --threshold", format_));
    } else if (threshold_ && (*threshold_ < min_native_threshold || *threshold_ > max_native_threshold)) {
      refuse(fmt::format("--threshold: the native format takes 2^-121 to 2^125, not {}", *threshold_));
    }
  }

  void run_alone(Report& report) override {
    ArrayReader input = open_floats(input_, read_options_);
    require_separate(output_, input_);
    std::optional<ArrayWriter> residual;
    if (!residual_.empty()) {
      require_separate(residual_, input_);
      if (same_file(residual_, output_))
        refuse(fmt::format("--residual '{}' would overwrite the message", residual_));
      residual.emplace(residual_, input.shape(), residual_type(input.dtype()), ArrayFormat::npy);
    }
    require_writable(output_);

    const Encoded encoded = encode(input);
    StagedFile file(output_, file_bytes(encoded.message));
    write_message(encoded.message, file);
    const Norms norms = take_residual(input, encoded.message, residual ? &*residual : nullptr, threads());
    file.commit();
    if (residual) residual->commit();

    Json& json = report.json();
    describe(encoded.message, json);
    if (encoded.message.is_native()) json["deferred_tiles"] = encoded.deferred_tiles;
    json["residual_norm"] = norms.residual;
    json["error"] = norms.input == 0 ? 0 : norms.residual / norms.input;
    tabulate(report);
  }

 private:
  [[nodiscard]] Encoded encode(ArrayReader& input) const {
    if (format_ != native_name) {
      const nd4j::Format format = format_ == list_name ? nd4j::Format::threshold : nd4j::Format::bitmap;
      return encode_nd4j(input, {.format = format, .threshold = *threshold_, .limit = limit_}, threads());
    }
    if (threshold_) return encode_to_threshold(input, *threshold_, threads());
    return encode_to_budget(input, bits_.value_or(CodecOptions{}.bits), threads());
  }

  std::string input_;
  std::string output_;
  std::string residual_;
  ArrayReadOptions read_options_;
  std::string format_ = native_name;
  std::optional<double> bits_;
  std::optional<double> threshold_;
  std::optional<std::int64_t> limit_;
};

class Decode final : public Tool {
 public:
  [[nodiscard]] Help help() const override {
    return {"decode", "Expand a message file into a .npy array", "gradwire decode grad.gw sent.npy"};
  }

  void declare(Flags& flags) override {
    flags.required_text("MESSAGE", "FILE", input_, "A message file of any format");
    flags.required_text("OUT", "FILE", output_, "The float32 .npy file to write");
  }

  void run_alone(Report& report) override {
    const Message message = read_message(input_);
    require_separate(output_, input_);
    if (message.is_native()) require_host_memory(message.elements(), 2 * sizeof(float));
    ArrayWriter output(output_, message.shape(), DType::float32, ArrayFormat::npy);
    output.append(view_of(message.decode(threads()).get(), message.elements(), Device::cpu()), nullptr);
    output.commit();
    describe(message, report.json());
    tabulate(report);
  }

 private:
  std::string input_;
  std::string output_;
};

class Inspect final : public Tool {
 public:
  [[nodiscard]] Help help() const override {
    return {"inspect", "Check a message file, and show what it holds", "gradwire inspect grad.gw --json"};
  }

  void declare(Flags& flags) override {
    flags.required_text("MESSAGE", "FILE", input_, "A message file of any format");
  }

  void run_alone(Report& report) override {
    describe(read_message(input_), report.json());
    tabulate(report);
  }

 private:
  std::string input_;
};

}  // namespace

std::unique_ptr<Command> make_encode_command() { return std::make_unique<Encode>(); }
std::unique_ptr<Command> make_decode_command() { return std::make_unique<Decode>(); }
std::unique_ptr<Command> make_inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace gradwire::cli
