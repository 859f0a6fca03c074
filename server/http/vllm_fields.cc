#include "server/http/vllm_fields.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/adapters/adapter_names.h"

namespace loraplex {
namespace {

using json = OrderedJson;

void ReadMix(JsonFields& fields, const json& parts, v1::Prompt& prompt) {
  constexpr std::string_view kShape = "must be a list of objects with adapter_id and weight";
  if (!parts.is_array()) return fields.Refuse("adapters", kShape);
  for (const json& object : parts) {
    if (!object.is_object()) return fields.Refuse("adapters", kShape);
    JsonFields part(object, absl::StrCat("adapters[", prompt.adapters_size(), "]."));
    v1::WeightedAdapter& adapter = *prompt.add_adapters();
    adapter.set_adapter_id(part.Get<std::string>("adapter_id").value_or(""));
    if (const auto weight = part.Get<float>("weight")) adapter.set_weight(*weight);
    fields.Update(part.Finish(json::object()));
  }
}

}  // namespace

std::string ReadModel(JsonFields& fields, std::string_view base_name, v1::Prompt& prompt) {
  std::string model = fields.Get<std::string>("model").value_or("");
  if (model.empty()) model = base_name;
  if (model != base_name) prompt.set_adapter_id(model);
  if (const json* parts = fields.Take("adapters")) ReadMix(fields, *parts, prompt);
  if (model != base_name && !prompt.adapters().empty()) {
    fields.Refuse("adapters", absl::StrCat("goes with the base model, ", InQuotes(base_name)));
  }
  return model;
}

absl::Status CheckModelName(std::string_view model, std::string_view base_name) {
  if (model == base_name || CheckAdapterId(model).ok()) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("model: ", InQuotes(model), " is neither ",
                                          InQuotes(base_name), " nor an adapter"));
}

void ReadTruncation(JsonFields& fields, const char* default_side, v1::Prompt& prompt) {
  const std::string side = fields.Get<std::string>("truncation_side").value_or(default_side);
  if (side != "left" && side != "right") fields.Refuse("truncation_side", "must be left or right");
  if (const auto tokens = fields.Get<int32_t>("truncate_prompt_tokens")) {
    prompt.mutable_truncation()->set_max_tokens(*tokens);
    prompt.mutable_truncation()->set_keep_start(side == "right");
  }
}

void ReadTextOptions(JsonFields& fields, v1::Prompt& prompt) {
  ReadTruncation(fields, "left", prompt);
  v1::Sampling& sampling = *prompt.mutable_sampling();
  sampling.set_keep_special_tokens(!fields.Get<bool>("skip_special_tokens").value_or(true));
  sampling.set_include_stop(fields.Get<bool>("include_stop_str_in_output").value_or(false));
}

int64_t ReadPriority(JsonFields& fields) {
  const json* priority = fields.Take("priority");
  if (priority == nullptr || !priority->is_number()) return 0;
  // A double would round a large one, such as a time in nanoseconds.
  if (priority->is_number_unsigned()) {
    return static_cast<int64_t>(std::min<uint64_t>(priority->get<uint64_t>(), INT64_MAX));
  }
  if (priority->is_number_integer()) return priority->get<int64_t>();
  return std::llround(std::clamp(priority->get<double>(), -0x1p62, 0x1p62));
}

bool ReadPromptLogprobs(JsonFields& fields, bool stream, v1::Sampling& sampling) {
  const std::optional<int32_t> candidates = fields.Get<int32_t>("prompt_logprobs");
  if (!candidates) return false;
  if (stream) fields.Refuse("prompt_logprobs", "cannot be streamed");
  sampling.set_prompt_logprobs(true);
  sampling.set_prompt_top_logprobs(*candidates);
  return true;
}

}  // namespace loraplex
