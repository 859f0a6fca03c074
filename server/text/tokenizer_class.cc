#include "server/text/tokenizer_class.h"

#include <algorithm>
#include <initializer_list>

#include "common/json_file.h"
#include "common/status_macros.h"
#include "server/text/tokenizer_files.h"

namespace loraplex {
namespace {

using nlohmann::json;

json Member(const json& object, const char* key) {
  return object.contains(key) ? object[key] : json();
}

bool IsOneOf(const json& value, std::initializer_list<const char*> texts) {
  return std::ranges::any_of(texts, [&](const char* text) { return value == text; });
}

void UseLlamaSteps(const json& config, json& document) {
  const bool prefixes = Member(config, "add_prefix_space") != false;
  const char* scheme = !prefixes ? "never" : Member(config, "legacy") == true ? "always" : "first";
  document["normalizer"] = nullptr;
  document["pre_tokenizer"] = {
      {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", false}};
  document["decoder"] = json::parse(R"({"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1}]})");
  if (!prefixes) document["decoder"]["decoders"].back()["start"] = 0;
}

void UseGpt2Steps(const json& config, json& document) {
  document["normalizer"] = nullptr;
  document["pre_tokenizer"] = {{"type", "ByteLevel"},
                               {"add_prefix_space", Member(config, "add_prefix_space") == true}};
}

}  // namespace

absl::Status ApplyTokenizerClass(const std::filesystem::path& folder, json& document) {
  const absl::StatusOr<json> config =
      ReadJsonObject(folder / "tokenizer_config.json", kMaxTokenizerFileBytes);
  if (absl::IsNotFound(config.status())) return absl::OkStatus();
  RETURN_IF_ERROR(config.status());
  // Whoever loads the model reports a damaged config.json.
  const json model = ReadJsonObject(folder / "config.json").value_or(json());
  // For these, AutoTokenizer pays no heed to the class that the file names.
  if (IsOneOf(Member(model, "model_type"), {"mistral", "mixtral", "granitemoe", "qwen2"})) {
    return absl::OkStatus();
  }
  // A class that does not fit the vocabulary is a slip of the publisher, which transformers makes
  // up for by the repository's name.
  const bool is_byte_level = Member(Member(document, "decoder"), "type") == "ByteLevel";
  const json name = Member(*config, "tokenizer_class");
  if (!is_byte_level && IsOneOf(name, {"LlamaTokenizer", "LlamaTokenizerFast"})) {
    UseLlamaSteps(*config, document);
  } else if (is_byte_level && IsOneOf(name, {"GPT2Tokenizer", "GPT2TokenizerFast"})) {
    UseGpt2Steps(*config, document);
  }
  return absl::OkStatus();
}

}  // namespace loraplex
