#include "ops/format_names.h"

#include <cstdlib>

#include "common/weight_formats.h"
#include "ops/call.h"

namespace pm::binding {
namespace {

// Removes and returns the text up to the first `separator`, or all of it.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(min64(taken.size() + 1, text.size()));
  return taken;
}

int32_t parse_count(std::string_view key, std::string_view value) {
  const bool is_number = !value.empty() && value.size() < 10 &&
                         value.find_first_not_of("0123456789") == std::string_view::npos;
  require(is_number, key, " must be a count of at most 9 digits, got '", value, "'");
  return std::atoi(std::string(value).c_str());
}

void set_parameter(std::string_view key, std::string_view value, Groupwise* g) {
  if (key == "codes") {
    g->codes = choose<CodeType>("codes", value,
                                {{"uint4", CodeType::kUint4},
                                 {"uint5", CodeType::kUint5},
                                 {"uint6", CodeType::kUint6},
                                 {"uint8", CodeType::kUint8},
                                 {"e2m1", CodeType::kE2M1},
                                 {"iq4_nl", CodeType::kIq4Nl}});
  } else if (key == "scales") {
    g->scale_dtype = choose<DType>("scales", value,
                                   {{"float32", DType::kFloat32},
                                    {"float16", DType::kFloat16},
                                    {"bfloat16", DType::kBFloat16}});
  } else if (key == "multipliers") {
    g->multipliers = choose<GroupMultipliers>(
        "multipliers", value,
        {{"int8", GroupMultipliers::kInt8}, {"e4m3", GroupMultipliers::kE4M3}});
  } else if (key == "offsets") {
    g->offsets = choose<GroupOffsets>(
        "offsets", value,
        {{"zero_points", GroupOffsets::kZeroPoints}, {"minimums", GroupOffsets::kMinimums}});
  } else if (key == "activations") {
    g->int8_activations = choose<bool>("activations", value, {{"float", false}, {"int8", true}});
  } else {
    g->*choose<int32_t Groupwise::*>("a groupwise parameter that is a number", key,
                                     {{"bias", &Groupwise::bias},
                                      {"group", &Groupwise::group},
                                      {"block", &Groupwise::block},
                                      {"slots", &Groupwise::slots}}) = parse_count(key, value);
  }
}

Groupwise parse_groupwise(std::string_view parameters) {
  Groupwise g{};
  while (!parameters.empty()) {
    std::string_view value = take_until(parameters, ',');
    const std::string_view key = take_until(value, '=');
    set_parameter(key, value, &g);
  }
  if (g.block == 0) g.block = g.group;
  if (g.codes == CodeType::kE2M1) g.bias = kE2M1Levels.bias;
  if (g.codes == CodeType::kIq4Nl) g.bias = kIq4NlLevels.bias;
  require(g.group > 0 && g.group % 16 == 0 && g.block % g.group == 0,
          "group must be a multiple of 16, and block a multiple of group");
  require(g.slots % 16 == 0 && g.slots <= kMaxDim, "slots must be a multiple of 16, up to ",
          kMaxDim);
  require(g.codes != CodeType::kE2M1 || g.offsets == GroupOffsets::kNone, "e2m1 has no offsets");
  require(g.bias < 256, "bias must be below 256");
  require(g.offsets != GroupOffsets::kMinimums || g.scale_dtype != DType::kFloat32,
          "minimums need 16-bit scales");
  return g;
}

}  // namespace

void parse_format(std::string_view name, Weight* weight) {
  std::string_view parameters = name;
  const std::string_view kind = take_until(parameters, ':');
  for (int index = 0; index < kFormatCount; ++index) {
    weight->format = WeightFormat(index);
    const bool groupwise = is_groupwise(weight->format);
    if ((groupwise ? kind : name) != traits_of(weight->format).name) continue;
    weight->groupwise = groupwise ? parse_groupwise(parameters) : Groupwise{};
    return;
  }
  std::string names;
  for (int index = 0; index < kFormatCount; ++index)
    (names += index ? ", " : "") += traits_of(WeightFormat(index)).name;
  require(false, "the weight format must be one of ", names, "; got '", name, "'");
}

}  // namespace pm::binding
