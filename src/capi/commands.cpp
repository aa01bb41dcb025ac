#include "capi/arguments.hpp"
#include "capi/status.hpp"
#include "commands/info.hpp"
#include "commands/plan.hpp"
#include "commands/units.hpp"
#include "gradwire/detail.h"

namespace gradwire::capi {
namespace {

using commands::Fields;
using commands::Flag;

struct TypeAndText {
  using Result = std::pair<const char*, std::string>;

  Result operator()(std::nullptr_t) const { return {"null", ""}; }
  Result operator()(bool value) const { return {"bool", value ? "true" : "false"}; }
  Result operator()(std::int64_t value) const { return {"int", std::to_string(value)}; }
  Result operator()(double value) const { return {"float", commands::format_number(value)}; }
  Result operator()(const std::string& value) const { return {"str", value}; }
  Result operator()(commands::EmptyList) const { return {"list", ""}; }
};

void pour(const Fields& fields, gradwire_detail_sink sink) {
  for (const auto& [pointer, value] : fields) {
    const auto [type, text] = std::visit(TypeAndText{}, value);
    required(sink, "sink")(pointer.c_str(), type, text.c_str());
  }
}

void describe(const commands::Help& help, const std::vector<Flag>& flags, Fields& fields) {
  add_fields(fields, "/" + help.name,
             {{"/summary", help.summary}, {"/example", help.example}, {"/flags", commands::EmptyList{}}});
  for (int index = 0; const Flag& flag : flags) {
    add_fields(fields, concat("/", help.name, "/flags/", index++),
               {{"/name", flag.name}, {"/value_name", flag.value_name}, {"/help", flag.help}});
  }
}

void assign(const std::vector<Flag>& flags, std::string_view name, const std::string& value) {
  const auto flag = std::ranges::find(flags, name, &Flag::name);
  if (flag == flags.end()) fail(ErrorCode::invalid_argument, "there is no flag ", name);
  try {
    flag->assign(value);
  } catch (const Error& error) {
    fail(error.code(), name, ": ", error.what());
  }
}

commands::Answer run(const std::string& command, std::span<const char* const> names,
                     std::span<const char* const> values) {
  commands::Plan plan;
  const bool is_plan = commands::read_choice(command, {"info", "plan"}) == 1;
  const std::vector<Flag> flags = is_plan ? plan.flags() : std::vector<Flag>();
  for (std::size_t index = 0; index < names.size(); ++index) {
    assign(flags, &required(names[index], "a flag"), &required(values[index], "a value"));
  }
  return is_plan ? plan.answer() : commands::info(std::nullopt);
}

}  // namespace
}  // namespace gradwire::capi

namespace gw = gradwire;

gradwire_status gradwire_detail_list_commands(gradwire_detail_sink sink) {
  return gw::capi::guarded([&] {
    gw::commands::Fields fields;
    gw::capi::describe(gw::commands::info_help(), {}, fields);
    gw::capi::describe(gw::commands::Plan::help(), gw::commands::Plan().flags(), fields);
    gw::capi::pour(fields, sink);
  });
}

gradwire_status gradwire_detail_run_command(const char* command, const char* const* flags,
                                            const char* const* values, int64_t count,
                                            gradwire_detail_sink sink) {
  return gw::capi::guarded([&] {
    const gw::commands::Answer answer =
        gw::capi::run(&gw::capi::required(command, "command"), gw::capi::array_of(flags, count, "flags"),
                      gw::capi::array_of(values, count, "values"));
    std::string text;
    gw::commands::add_columns(text, answer.table, true);
    gw::commands::add_columns(text, answer.facts, false);
    gw::commands::Fields fields{{"/text", text}};
    add_fields(fields, "/json", answer.fields);
    gw::capi::pour(fields, sink);
  });
}
