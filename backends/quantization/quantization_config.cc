#include "backends/quantization/quantization_config.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "backends/models/config_fields.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Format = Scheme::Format;
using Values = Scheme::Values;
using Input = Scheme::Input;

// How a GPTQ or AWQ tool searched for the weights, which modules it left alone (their tensors show
// that), and which kernels it would run.
constexpr std::string_view kWithoutEffect =
    "act_group_aware backend batch_size block_name_to_quantize cache_block_outputs "
    "damp_auto_increment damp_percent dataset disable_exllama do_fuse exllama_config "
    "fuse_max_seq_len lm_head max_input_length meta method model_file_base_name "
    "model_name_or_path model_seqlen module_name_preceding_first_block "
    "modules_in_block_to_quantize modules_to_fuse modules_to_not_convert mse pad_token_id "
    "static_groups sym tokenizer true_sequential use_cuda_fp16 use_exllama zero_point";

// `known` is a list of keys with spaces between them.
void RefuseOthers(const ConfigFields& fields, std::string_view known) {
  const std::vector<std::string_view> keys = absl::StrSplit(known, ' ');
  for (const std::string& key : fields.Keys()) {
    if (fields.IsOn(key) && std::ranges::count(keys, key) == 0) {
      fields.Fail(key, "is not supported");
    }
  }
}

// In lower case.
std::string Choice(const ConfigFields& fields, const std::string& key, std::string_view fallback,
                   std::initializer_list<std::string_view> choices) {
  std::string choice = absl::AsciiStrToLower(fields.Text(key, fallback));
  if (std::ranges::count(choices, choice) == 0) {
    fields.Fail(key,
                absl::StrCat("is not supported; Loraplex reads ", absl::StrJoin(choices, ", ")));
  }
  return choice;
}

Values IntegersOf(const ConfigFields& fields, const std::string& key,
                  std::optional<int64_t> fallback) {
  const int64_t bits = fields.Count(key, fallback);
  if (bits != 4 && bits != 8) fields.Fail(key, "is not supported; Loraplex reads 4 and 8 bits");
  return bits == 4 ? Values::kInt4 : Values::kInt8;
}

void ReadBlock(const ConfigFields& fields, const std::string& key, Scheme& scheme) {
  const std::vector<int32_t> sizes = fields.Indices(key);
  if (sizes.size() != 2 || sizes[0] == 0 || sizes[1] == 0) {
    fields.Fail(key, "must be two sizes above zero");
    return;
  }
  scheme.block_rows = sizes[0];
  scheme.block_columns = sizes[1];
}

constexpr std::string_view kArguments =
    "actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype "
    "strategy symmetric type zp_dtype";

void ReadWeights(const ConfigFields& weights, Scheme& scheme) {
  RefuseOthers(weights, kArguments);
  if (weights.IsOn("dynamic")) weights.Fail("dynamic", "is not supported for weights");
  scheme.values = IntegersOf(weights, "num_bits", 8);
  scheme.needs_zeros = !weights.Flag("symmetric", true);
  if (Choice(weights, "type", "int", {"int", "float"}) == "float") {
    if (scheme.values == Values::kInt4) weights.Fail("num_bits", "FP4 is not supported");
    scheme.values = Values::kFloat8;
  }
  const std::string strategy =
      Choice(weights, "strategy", "", {"tensor", "channel", "group", "block"});
  if (strategy == "tensor") scheme.block_rows = 0;
  if (strategy == "group") scheme.block_columns = weights.Count("group_size");
  if (strategy == "block") ReadBlock(weights, "block_structure", scheme);
  if (weights.IsOn("actorder")) {
    // The other two orders leave the columns of a group side by side.
    const std::string order =
        weights.IsText("actorder")
            ? Choice(weights, "actorder", "", {"group", "dynamic", "weight", "static"})
            : "group";
    scheme.needs_group_index = order == "group" || order == "dynamic";
  }
}

void ReadInputs(const ConfigFields& group, Scheme& scheme) {
  const ConfigFields inputs = group.Object("input_activations");
  RefuseOthers(inputs, kArguments);
  if (inputs.Count("num_bits", 8) != 8) inputs.Fail("num_bits", "must be 8");
  // FP8 activations are a way to go faster on some GPUs. Here they stay in the model's dtype.
  if (Choice(inputs, "type", "int", {"int", "float"}) == "float") {
    if (scheme.values != Values::kFloat8) inputs.Fail("type", "needs FP8 weights");
    return;
  }
  if (scheme.values != Values::kInt8 || scheme.block_columns > 0 || scheme.needs_zeros) {
    group.Fail("input_activations", "needs symmetric int8 weights, scaled by tensor or channel");
  }
  scheme.needs_input_zero = !inputs.Flag("symmetric", true);
  if (inputs.Flag("dynamic")) {
    scheme.input = Input::kPerToken;
    Choice(inputs, "strategy", "", {"token"});
    if (scheme.needs_input_zero) inputs.Fail("symmetric", "is not supported with dynamic scales");
  } else {
    scheme.input = Input::kStatic;
    Choice(inputs, "strategy", "", {"tensor"});
  }
}

Scheme ReadGroup(const ConfigFields& config, const ConfigFields& group) {
  RefuseOthers(group, "format input_activations targets weights");
  const std::string format =
      Choice(group.Has("format") ? group : config, "format", "",
             {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized"});
  Scheme scheme{.format = format == "pack-quantized" ? Format::kPacked : Format::kUnpacked};
  if (!group.Has("weights")) group.Fail("weights", "is missing; activations alone are not read");
  ReadWeights(group.Object("weights"), scheme);
  if (group.Has("input_activations")) ReadInputs(group, scheme);
  if (scheme.values == (scheme.format == Format::kPacked ? Values::kFloat8 : Values::kInt4)) {
    group.Fail("weights", absl::StrCat("is not supported in the format ", format));
  }
  return scheme;
}

// Changes what `fields` mentions.
Scheme ReadGroupedIntegers(const ConfigFields& fields, Scheme scheme) {
  scheme.values = IntegersOf(fields, "bits", scheme.values == Values::kInt4 ? 4 : 8);
  if (scheme.format == Format::kAwq && scheme.values != Values::kInt4) {
    fields.Fail("bits", "is not supported; AWQ packs 4 bits");
  }
  scheme.block_columns = std::max<int64_t>(0, fields.Count("group_size", scheme.block_columns, -1));
  scheme.needs_group_index =
      fields.Flag("desc_act", scheme.needs_group_index) && scheme.format != Format::kAwq;
  return scheme;
}

std::optional<ConfigFields> FindSettings(const ConfigFields& model) {
  // The second is where early releases of compressed-tensors wrote them.
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (model.IsOn(key)) return model.Object(key);
  }
  if (!model.IsObject("text_config")) return std::nullopt;
  return FindSettings(model.Object("text_config"));
}

}  // namespace

absl::StatusOr<QuantizationConfig> QuantizationConfig::Read(const std::filesystem::path& folder,
                                                            const ModuleNames& names) {
  ASSIGN_OR_RETURN(const ConfigFields model, ConfigFields::Read(folder / "config.json"));
  QuantizationConfig config;
  config.names_ = names;
  const std::optional<ConfigFields> found = FindSettings(model);
  if (!found) return config;
  const ConfigFields& fields = *found;
  const std::string method =
      Choice(fields, "quant_method", "",
             {"compressed-tensors", "gptq", "awq", "fp8", "mxfp4", "smoothquant"});
  if (method == "compressed-tensors") config.ReadCompressedTensors(fields);
  if (method == "gptq" || method == "awq") config.ReadGptqOrAwq(fields, method == "awq");
  if (method == "fp8") config.ReadFp8(fields);
  if (method == "mxfp4") {
    RefuseOthers(fields, "dequantize modules_to_not_convert quant_method");
    config.otherwise_ = {.format = Format::kMxfp4, .values = Values::kFloat4, .block_columns = 32};
  }
  if (method == "smoothquant") RefuseOthers(fields, "quant_method");
  RETURN_IF_ERROR(model.status());
  return config;
}

void QuantizationConfig::ReadCompressedTensors(const ConfigFields& fields) {
  RefuseOthers(fields,
               "config_groups format global_compression_ratio ignore quant_method "
               "quantization_status sparsity_config version");
  Choice(fields.Object("sparsity_config"), "format", "dense", {"dense"});
  for (const std::string& target : fields.Texts("ignore")) {
    AddRule(fields, "ignore", target, std::nullopt);
  }
  // The library's order: names, then patterns as they sort, then the class.
  std::map<std::pair<bool, std::string>, Scheme> targets;
  const ConfigFields groups = fields.Object("config_groups");
  for (const std::string& name : groups.Keys()) {
    const ConfigFields group = groups.Object(name);
    const Scheme scheme = ReadGroup(fields, group);
    may_fold_scales_ |= scheme.values != Values::kFloat8;
    for (const std::string& target : group.Texts("targets")) {
      targets[{target.starts_with("re:"), target}] = scheme;
      if (target == "Linear") otherwise_ = scheme;
    }
  }
  for (const auto& [target, scheme] : targets) {
    AddRule(fields, "config_groups", target.second, scheme);
  }
}

void QuantizationConfig::ReadGptqOrAwq(const ConfigFields& fields, bool awq) {
  const std::string settings = absl::StrCat("bits desc_act group_size ", kWithoutEffect);
  RefuseOthers(fields,
               settings + " checkpoint_format dynamic format pack_dtype quant_method version");
  Choice(fields, "pack_dtype", "int32", {"int32"});
  Scheme scheme{.format = Format::kAwq, .values = Values::kInt4, .block_columns = 128};
  may_fold_scales_ = awq;
  if (awq) {
    for (const char* key : {"version", "format", "checkpoint_format"}) {
      Choice(fields, key, "gemm", {"gemm"});
    }
  } else {
    const char* key = fields.Has("checkpoint_format") ? "checkpoint_format" : "format";
    const bool v1 = Choice(fields, key, "gptq", {"gptq", "gptq_v2"}) == "gptq";
    scheme.format = v1 ? Format::kGptqV1 : Format::kGptqV2;
  }
  scheme.needs_zeros = true;
  otherwise_ = ReadGroupedIntegers(fields, scheme);

  const ConfigFields dynamic = fields.Object("dynamic");
  for (const std::string& key : dynamic.Keys()) {
    // These name modules that were left alone.
    if (key.starts_with("-:")) continue;
    RefuseOthers(dynamic.Object(key), settings);
    AddRule(dynamic, key, absl::StrCat("re:", absl::StripPrefix(key, "+:")),
            ReadGroupedIntegers(dynamic.Object(key), *otherwise_));
  }
}

void QuantizationConfig::ReadFp8(const ConfigFields& fields) {
  RefuseOthers(fields,
               "act_per_tensor activation_scheme dequantize fmt ignored_layers modules_to_convert "
               "modules_to_not_convert quant_method scale_fmt weight_block_size weight_per_tensor");
  Choice(fields, "fmt", "e4m3", {"e4m3"});
  Scheme scheme{.values = Values::kFloat8, .block_rows = 0};
  if (fields.Has("weight_block_size")) ReadBlock(fields, "weight_block_size", scheme);
  otherwise_ = scheme;
}

void QuantizationConfig::AddRule(const ConfigFields& fields, const std::string& key,
                                 std::string_view target, std::optional<Scheme> scheme) {
  if (!absl::ConsumePrefix(&target, "re:")) {
    by_name_.emplace(names_.Canonical(target), NameRule{patterns_.size(), scheme});
  } else if (auto pattern = ModulePattern::Compile(absl::StrCat("(?:", target, ").*"));
             pattern.ok()) {
    patterns_.push_back({*std::move(pattern), scheme});
  } else {
    fields.Fail(key, absl::StrCat(Printable(target), " is ", pattern.status().message()));
  }
}

absl::StatusOr<std::optional<Scheme>> QuantizationConfig::SchemeOf(std::string_view module) const {
  // transformers renames modules as it loads and saves them, so a pattern may mean any spelling.
  const std::string canonical = names_.Canonical(module);
  std::vector<std::string> spellings = {std::string(module), canonical};
  if (!names_.towers.empty()) {
    for (const auto& wrapping : names_.wrappings)
      spellings.push_back(names_.Rewrap(module, &wrapping));
  }
  const auto named = by_name_.find(canonical);
  const NameRule last =
      named == by_name_.end() ? NameRule{patterns_.size(), otherwise_} : named->second;
  for (const PatternRule& rule : std::span(patterns_).first(last.patterns_before)) {
    for (const std::string& name : spellings) {
      ASSIGN_OR_RETURN(const bool matches, rule.pattern.Matches(name));
      if (matches) return rule.scheme;
    }
  }
  return last.scheme;
}

}  // namespace loraplex
