#include "backends/peft/peft_task.h"

#include <map>
#include <string>
#include <string_view>

#include "absl/algorithm/container.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using HeadTensors = std::map<std::string, StoredTensor>;

// A state dict, or a trained bias, also brings the wrapper's copy and the untrained original.
constexpr std::string_view kHeadKeys[] = {"weight",
                                          "bias",
                                          "modules_to_save.weight",
                                          "modules_to_save.bias",
                                          "original_module.weight",
                                          "original_module.bias"};

// Returns the head's trained "weight" or "bias", or null.
const StoredTensor* FindTrained(const HeadTensors& head, const std::string& name) {
  auto found = head.find(name);
  if (found == head.end()) found = head.find("modules_to_save." + name);
  return found == head.end() ? nullptr : &found->second;
}

absl::StatusOr<AdapterTask> NamedOrInferredTask(const PeftConfig& config,
                                                const PeftTensors& tensors) {
  const auto& [name, library] = config.model_class();
  // LLM2Vec's classes keep the weights' names and drop the causal mask.
  if (name.ends_with("BiModel")) {
    return Invalid(PeftConfig::kFile, ": auto_mapping: ", InQuotes(name),
                   " needs bidirectional attention, which is not supported");
  }
  if (config.task()) return *config.task();
  if (tensors.label_head.empty() && !tensors.bare) return AdapterTask::kGenerate;
  if (!library.empty() && !library.starts_with("transformers.models.")) {
    return Invalid(PeftConfig::kFile, ": auto_mapping: ", InQuotes(name),
                   " is no class of transformers, and may need bidirectional attention, which is "
                   "not supported; if it is causal, set task_type");
  }
  if (name.ends_with("ForSequenceClassification")) return AdapterTask::kClassifySequence;
  if (name.ends_with("ForTokenClassification")) return AdapterTask::kClassifyTokens;
  return tensors.bare ? AdapterTask::kEmbed : AdapterTask::kGenerate;
}

}  // namespace

absl::StatusOr<AdapterTask> FindTask(const PeftConfig& config, const PeftTensors& tensors) {
  ASSIGN_OR_RETURN(const AdapterTask task, NamedOrInferredTask(config, tensors));
  if (tensors.bare && task != AdapterTask::kEmbed) {
    return tensors.bare->Error(
        absl::StrCat(kNoModule,
                     ", but to one of a model without a head; if the adapter was trained for "
                     "embeddings, set task_type to FEATURE_EXTRACTION"));
  }
  const HeadTensors& head = tensors.label_head;
  if (task != AdapterTask::kClassifySequence && task != AdapterTask::kClassifyTokens) {
    if (head.empty()) return task;
    return head.begin()->second.Error(
        "belongs to a classifier's head; set task_type to SEQ_CLS or TOKEN_CLS");
  }
  for (const auto& [key, tensor] : head) {
    if (absl::c_linear_search(kHeadKeys, key)) continue;
    return tensor.Error(
        absl::StrCat("is not supported: a classifier's head must be one linear "
                     "layer without LoRA; leave \"",
                     kLabelHead, "\" out of target_modules"));
  }
  if (FindTrained(head, "weight") != nullptr) return task;
  return Invalid("task_type names a classifier, but the file has no ", kLabelHead,
                 ".weight; train a model for classification with \"", kLabelHead,
                 "\" in modules_to_save");
}

absl::StatusOr<ModuleChange> ReadLabelHead(const PeftTensors& tensors, int64_t hidden,
                                           DigestingReader& reader) {
  ModuleChange head;
  const StoredTensor* const weight = FindTrained(tensors.label_head, "weight");
  if (weight == nullptr) return head;
  const int64_t labels = weight->shape.size() == 2 ? weight->shape[0] : 1;
  if (labels > INT32_MAX) return weight->Error("has too many labels");
  ASSIGN_OR_RETURN(head.weight, reader.Read(*weight, {labels, hidden}));
  if (const StoredTensor* const bias = FindTrained(tensors.label_head, "bias")) {
    ASSIGN_OR_RETURN(head.vector, reader.ReadFloats(*bias, {labels}));
  }
  return head;
}

}  // namespace loraplex
