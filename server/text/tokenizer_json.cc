#include "server/text/tokenizer_json.h"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/json_file.h"
#include "common/printable.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "server/text/tokenizer_class.h"
#include "server/text/tokenizer_files.h"
#include "server/text/unicode.h"

// A missing or mistyped field throws here, and ReadTokenizerJson turns that into a status.

namespace loraplex {
namespace {

using nlohmann::json;

// Each pre-tokenizer is a level of recursion.
constexpr size_t kMaxSequenceLength = 32;

// Steps that lengthen a text multiply, so a short file could fill the memory from one character.
constexpr int kMaxGrowth = 256;

// What ByteLevel cuts by when `use_regex` is set.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

const std::string& Text(const json& value) { return value.get_ref<const std::string&>(); }
const json::array_t& List(const json& value) { return value.get_ref<const json::array_t&>(); }

// Null if `object` lacks `key`.
const json& Optional(const json& object, const char* key) {
  static const json null;
  return object.contains(key) ? object[key] : null;
}

bool Flag(const json& object, const char* key, bool fallback = false) {
  const json& value = Optional(object, key);
  return value.is_null() ? fallback : value.get<bool>();
}

absl::Status Unsupported(std::string_view what, const json& value) {
  return Invalid(what, " ", Excerpt(value), " is not supported");
}

// Refuses every other field that is switched on.
absl::Status AllowOnly(const json& object, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    if (key == "type" || std::ranges::count(known, key) > 0) continue;
    const bool empty_text = value.is_string() && value.get_ref<const std::string&>().empty();
    if (value.is_null() || value == false || value == 0 || empty_text) continue;
    return Unsupported(absl::StrCat(Excerpt(key), " set to"), value);
  }
  return absl::OkStatus();
}

absl::StatusOr<int32_t> ReadId(const json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > std::numeric_limits<int32_t>::max()) {
    return Invalid(Excerpt(value), " is not a token id");
  }
  return value.get<int32_t>();
}

absl::StatusOr<std::string> ReadCharacter(const json& component, const char* key) {
  const std::string& text = Text(component.at(key));
  if (text.empty() || FirstCharacter(text).size != text.size()) return Unsupported(key, text);
  return text;
}

// The components of a section, with each Sequence replaced by its list `key`.
absl::StatusOr<std::vector<const json*>> Flatten(const json& section, const char* key) {
  std::vector<const json*> components;
  if (section.is_null()) return components;
  if (section.at("type") != "Sequence") return std::vector{&section};
  for (const json& member : List(section.at(key))) {
    ASSIGN_OR_RETURN(const std::vector<const json*> inner, Flatten(member, key));
    components.insert(components.end(), inner.begin(), inner.end());
  }
  if (components.size() > kMaxSequenceLength) {
    return Invalid("a Sequence of more than ", kMaxSequenceLength, " is not supported");
  }
  return components;
}

absl::StatusOr<std::pair<std::string, std::string>> ReadReplace(const json& component) {
  RETURN_IF_ERROR(AllowOnly(component, {"pattern", "content"}));
  const json& from = Optional(component.at("pattern"), "String");
  if (from.is_null() || Text(from).empty()) return Unsupported("Replace of", component["pattern"]);
  return std::pair(Text(from), Text(component.at("content")));
}

// Takes in a step that can turn `from` bytes into `to`.
absl::Status Grow(double& growth, size_t from, size_t to) {
  growth *= std::max(1.0, 1.0 * to / from);
  if (growth <= kMaxGrowth) return absl::OkStatus();
  return Invalid("steps that can lengthen a text more than ", kMaxGrowth,
                 " times are not supported");
}

auto Replacer(std::string from, std::string to) {
  return [from = std::move(from), to = std::move(to)](std::string_view text) {
    return absl::StrReplaceAll(text, {{from, to}});
  };
}

struct Metaspace {
  std::string marker;
  std::string prepend_scheme;
  bool split;
};

absl::StatusOr<Metaspace> ReadMetaspace(const json& component) {
  RETURN_IF_ERROR(AllowOnly(
      component, {"replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"}));
  ASSIGN_OR_RETURN(std::string marker, ReadCharacter(component, "replacement"));
  std::string scheme = component.value("prepend_scheme", "always");
  if (!Flag(component, "add_prefix_space", true)) scheme = "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    return Unsupported("prepend_scheme", scheme);
  }
  return Metaspace{std::move(marker), std::move(scheme), Flag(component, "split", true)};
}

absl::Status ReadNormalizers(const json& section, TokenizerPipeline& pipeline) {
  ASSIGN_OR_RETURN(const std::vector<const json*> components, Flatten(section, "normalizers"));
  for (const json* component : components) {
    const json& type = component->at("type");
    pipeline.description += component->dump();
    if (type == "NFC") {
      RETURN_IF_ERROR(AllowOnly(*component, {}));
      pipeline.normalizers.emplace_back(ToNfc);
      pipeline.max_shrinkage *= kMaxNfcShrinkage;
      RETURN_IF_ERROR(Grow(pipeline.max_growth, 4, 12));  // U+1D160 is the worst.
    } else if (type == "Prepend") {
      RETURN_IF_ERROR(AllowOnly(*component, {"prepend"}));
      RETURN_IF_ERROR(Grow(pipeline.max_growth, 1, 1 + Text(component->at("prepend")).size()));
      pipeline.normalizers.emplace_back(
          [prefix = Text(component->at("prepend"))](std::string_view text) {
            return text.empty() ? "" : absl::StrCat(prefix, text);
          });
    } else if (type == "Replace") {
      ASSIGN_OR_RETURN(const auto replace, ReadReplace(*component));
      const auto& [from, to] = replace;
      RETURN_IF_ERROR(Grow(pipeline.max_growth, from.size(), to.size()));
      pipeline.normalizers.emplace_back(Replacer(from, to));
      if (!to.empty()) pipeline.max_shrinkage *= std::max(1.0, 1.0 * from.size() / to.size());
    } else {
      return Unsupported("type", type);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<PreTokenizer> ReadSplit(const json& component) {
  RETURN_IF_ERROR(AllowOnly(component, {"pattern", "behavior", "invert"}));
  const json& regex = Optional(component.at("pattern"), "Regex");
  const json& literal = Optional(component.at("pattern"), "String");
  if (regex.is_null() == literal.is_null()) return Unsupported("Split on", component["pattern"]);
  const std::string pattern = regex.is_null() ? PatternFor(Text(literal)) : Text(regex);
  const json& behavior = component.at("behavior");
  const bool invert = Flag(component, "invert");
  if (behavior == "Isolated") return RegexSplitter(pattern, SplitInto::kGapsAndMatches);
  if (behavior == "Removed") {
    return RegexSplitter(pattern, invert ? SplitInto::kMatches : SplitInto::kGaps);
  }
  if (behavior == "MergedWithPrevious" && !invert) {
    return RegexSplitter(pattern, SplitInto::kGapsWithTheirMatch);
  }
  return Unsupported(invert ? "inverted Split behavior" : "Split behavior", behavior);
}

absl::Status ReadPreTokenizers(const json& section, TokenizerPipeline& pipeline) {
  ASSIGN_OR_RETURN(const std::vector<const json*> components, Flatten(section, "pretokenizers"));
  std::vector<PreTokenizer>& steps = pipeline.pre_tokenizers;
  for (const json* component : components) {
    const json& type = component->at("type");
    if (type == "Split" || type == "Digits") pipeline.description += component->dump();
    if (type == "Split") {
      ASSIGN_OR_RETURN(steps.emplace_back(), ReadSplit(*component));
    } else if (type == "Digits") {
      RETURN_IF_ERROR(AllowOnly(*component, {"individual_digits"}));
      steps.push_back(DigitSplitter(Flag(*component, "individual_digits")));
    } else if (type == "ByteLevel") {
      RETURN_IF_ERROR(AllowOnly(*component, {"add_prefix_space", "use_regex", "trim_offsets"}));
      const bool prefixes = Flag(*component, "add_prefix_space");
      RETURN_IF_ERROR(Grow(pipeline.max_growth, 1, prefixes ? 4 : 2));
      if (prefixes) steps.push_back(Prefixer(" ", false));
      const bool splits = Flag(*component, "use_regex", true);
      absl::StrAppend(&pipeline.description, "ByteLevel ", prefixes, splits);
      if (splits) {
        ASSIGN_OR_RETURN(steps.emplace_back(),
                         RegexSplitter(kGpt2Pattern, SplitInto::kGapsAndMatches));
      }
      steps.push_back(Respeller(ToByteLevel));
    } else if (type == "Metaspace") {
      ASSIGN_OR_RETURN(const Metaspace metaspace, ReadMetaspace(*component));
      const auto& [marker, scheme, split] = metaspace;
      absl::StrAppend(&pipeline.description, "Metaspace ", marker, scheme, split);
      RETURN_IF_ERROR(Grow(pipeline.max_growth, 1, 1 + marker.size()));
      steps.push_back(Respeller(Replacer(" ", marker)));
      if (scheme != "never") steps.push_back(Prefixer(marker, scheme == "first"));
      if (split) steps.push_back(MarkerSplitter(marker));
    } else {
      return Unsupported("type", type);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadDecoders(const json& section, TokenizerPipeline& pipeline) {
  ASSIGN_OR_RETURN(const std::vector<const json*> components, Flatten(section, "decoders"));
  if (components.empty()) return Invalid("a tokenizer without one is not supported");
  DecoderOptions options;
  // Once tokens are joined, a replacement could span them, and no output could be streamed.
  bool joined = false;
  bool fused = false;
  for (const json* component : components) {
    const json& type = component->at("type");
    const bool is_first = component == components.front();
    if (type == "ByteLevel" && is_first) {
      RETURN_IF_ERROR(AllowOnly(*component, {"add_prefix_space", "use_regex", "trim_offsets"}));
      options.byte_level = joined = fused = true;
    } else if (type == "Metaspace" && is_first) {
      ASSIGN_OR_RETURN(const Metaspace metaspace, ReadMetaspace(*component));
      options.replacements.emplace_back(metaspace.marker, " ");
      if (metaspace.prepend_scheme != "never") options.first_token_marker = metaspace.marker;
    } else if (type == "Replace" && !joined) {
      ASSIGN_OR_RETURN(options.replacements.emplace_back(), ReadReplace(*component));
    } else if (type == "ByteFallback" && !joined) {
      RETURN_IF_ERROR(AllowOnly(*component, {}));
      options.byte_fallback = joined = true;
    } else if (type == "Fuse") {
      RETURN_IF_ERROR(AllowOnly(*component, {}));
      joined = fused = true;
    } else if (type == "Strip" && fused && options.strip.empty()) {
      RETURN_IF_ERROR(AllowOnly(*component, {"content", "start"}));
      ASSIGN_OR_RETURN(options.strip, ReadCharacter(*component, "content"));
      const json& start = component->at("start");
      if (start != 0 && start != 1) return Unsupported("Strip with start", start);
      options.strip_count = start.get<int>();
    } else {
      return Unsupported(components.size() == 1 ? "type" : "at its place in the Sequence, type",
                         type);
    }
  }
  double growth = 1;
  for (const auto& [from, to] : options.replacements) {
    RETURN_IF_ERROR(Grow(growth, from.size(), to.size()));
  }
  pipeline.description +=
      json::array({options.byte_level, options.replacements, options.byte_fallback,
                   options.first_token_marker, options.strip_count > 0 ? options.strip : ""})
          .dump();
  pipeline.texts = TokenTexts(std::move(options));
  return absl::OkStatus();
}

absl::Status ReadMerges(const json& merges, Bpe& bpe) {
  for (const json& merge : List(merges)) {
    // Files from before `tokenizers` 0.20 join the two parts with a space.
    if (merge.is_string() && Text(merge).starts_with("#version")) continue;
    using Parts = std::vector<std::string>;
    const Parts parts =
        merge.is_string() ? Parts(absl::StrSplit(Text(merge), ' ')) : merge.get<Parts>();
    if (parts.size() != 2 || !bpe.AddMerge(parts[0], parts[1])) {
      return Invalid("merge ", Excerpt(merge), " does not join two tokens into a third");
    }
  }
  return absl::OkStatus();
}

absl::Status DigestMerges(const json& model, TokenizerPipeline& pipeline) {
  Sha256Stream digest;
  digest.Add(absl::StrCat(Flag(model, "byte_fallback"), Flag(model, "ignore_merges")));
  for (const json& merge : Optional(model, "merges")) {
    if (merge.is_string() && Text(merge).starts_with("#version")) continue;
    // A string iterates as itself. ReadMerges() refuses what is neither that nor a pair.
    for (const json& part : merge) {
      if (part.is_string()) digest.Add(absl::StrCat(Text(part), " "));
    }
  }
  pipeline.merges_digest = digest.FinishHex();
  return absl::OkStatus();
}

absl::Status ReadModel(const json& model, TokenizerPipeline& pipeline) {
  RETURN_IF_ERROR(AllowOnly(
      model, {"vocab", "merges", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"}));
  Vocabulary vocabulary;
  for (const auto& [token, value] : model.at("vocab").get_ref<const json::object_t&>()) {
    ASSIGN_OR_RETURN(const int32_t id, ReadId(value));
    if (pipeline.texts.Find(id) != nullptr) return Invalid("two tokens have the id ", id);
    vocabulary[token] = id;
    pipeline.texts.Add(id, token, /*is_special=*/false, /*is_respelled=*/false);
    pipeline.longest_token_bytes = std::max(pipeline.longest_token_bytes, token.size());
  }
  BpeOptions options = {.fuse_unknown = Flag(model, "fuse_unk"),
                        .byte_fallback = Flag(model, "byte_fallback"),
                        .ignore_merges = Flag(model, "ignore_merges")};
  if (const json& unknown = Optional(model, "unk_token"); !unknown.is_null()) {
    options.unknown_token = Text(unknown);
  }
  const auto bpe = std::make_shared<Bpe>(std::move(vocabulary), std::move(options));
  pipeline.bpe = bpe;
  return ReadMerges(model.at("merges"), *bpe);
}

absl::StatusOr<AddedTokenEntry> ReadAddedToken(const json& token) {
  RETURN_IF_ERROR(AllowOnly(token, {"id", "__type", "content", "single_word", "lstrip", "rstrip",
                                    "normalized", "special"}));
  return AddedTokenEntry{Text(token.at("content")), Flag(token, "single_word"),
                         Flag(token, "lstrip"),     Flag(token, "rstrip"),
                         Flag(token, "normalized"), Flag(token, "special")};
}

void AddToken(int32_t id, const AddedTokenEntry& token, TokenizerPipeline& pipeline) {
  const std::string text = token.normalized ? pipeline.Normalize(token.content) : token.content;
  (token.normalized ? pipeline.normalized_tokens : pipeline.raw_tokens)
      .Add(text, {id, token.single_word, token.lstrip, token.rstrip});
  pipeline.texts.Add(id, text, token.special, /*is_respelled=*/text != token.content);
  pipeline.longest_token_bytes = std::max(pipeline.longest_token_bytes, text.size());
  pipeline.added_tokens[id] = token;
}

absl::Status ReadAddedTokens(const json& section, TokenizerPipeline& pipeline) {
  if (section.is_null()) return absl::OkStatus();
  const Vocabulary& vocabulary = pipeline.bpe->vocabulary();
  int32_t next_id = std::ssize(vocabulary);
  absl::flat_hash_set<std::string> seen;
  for (const json& listed : List(section)) {
    ASSIGN_OR_RETURN(const AddedTokenEntry token, ReadAddedToken(listed));
    const std::string& content = token.content;
    if (content.empty()) continue;
    if (!seen.insert(content).second) return Invalid(Excerpt(content), " is listed twice");
    // `tokenizers` numbers them in this way, whatever ids the file gives.
    AddToken(vocabulary.contains(content) ? vocabulary.at(content) : next_id++, token, pipeline);
  }
  return absl::OkStatus();
}

absl::Status ReadTemplate(const json& component, TokenizerPipeline& pipeline) {
  RETURN_IF_ERROR(AllowOnly(component, {"single", "pair", "special_tokens"}));
  int texts = 0;
  for (const json& item : List(component.at("single"))) {
    if (item.contains("Sequence")) {
      if (item["Sequence"].at("id") != "A") return Unsupported("template item", item);
      ++texts;
      continue;
    }
    const std::string& name = Text(item.at("SpecialToken").at("id"));
    const json& token = Optional(component.at("special_tokens"), name.c_str());
    if (token.is_null()) return Invalid("special_tokens lacks ", Excerpt(name));
    for (const json& value : List(token.at("ids"))) {
      ASSIGN_OR_RETURN(const int32_t id, ReadId(value));
      (texts == 0 ? pipeline.prefix_ids : pipeline.suffix_ids).push_back(id);
    }
  }
  return texts == 1 ? absl::OkStatus() : Unsupported("template", component["single"]);
}

absl::Status ReadPostProcessors(const json& section, TokenizerPipeline& pipeline) {
  ASSIGN_OR_RETURN(const std::vector<const json*> components, Flatten(section, "processors"));
  bool has_template = false;
  for (const json* component : components) {
    const json& type = component->at("type");
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (type != "TemplateProcessing") return Unsupported("type", type);
    if (std::exchange(has_template, true)) return Unsupported("a second", type);
    RETURN_IF_ERROR(ReadTemplate(*component, pipeline));
  }
  pipeline.description += json::array({pipeline.prefix_ids, pipeline.suffix_ids}).dump();
  return absl::OkStatus();
}

using Section = std::pair<const char*, absl::Status (*)(const json&, TokenizerPipeline&)>;

absl::Status ReadSections(const json& document, std::initializer_list<Section> sections,
                          TokenizerPipeline& pipeline) {
  for (const auto& [name, read] : sections) {
    try {
      RETURN_IF_ERROR(WithContext(read(Optional(document, name), pipeline), name));
    } catch (const json::exception& error) {
      return Invalid(name, ": malformed: ", Printable(error.what()));
    }
  }
  return absl::OkStatus();
}

// Reads all but the tokens. This comes first, because tokens are decoded as they are read, and
// added ones are normalized.
absl::Status ReadSteps(const json& document, TokenizerPipeline& pipeline) {
  // Trainers leave truncation and padding behind; transformers does not apply them to prompts.
  RETURN_IF_ERROR(
      AllowOnly(document, {"version", "truncation", "padding", "decoder", "normalizer",
                           "pre_tokenizer", "model", "added_tokens", "post_processor"}));
  if (const json& version = Optional(document, "version"); !version.is_null() && version != "1.0") {
    return Unsupported("version", version);
  }
  // Another kind of model is named before the components that go with it.
  const json& model = Optional(document, "model");
  if (const json& type = Optional(model, "type"); !type.is_null() && type != "BPE") {
    return Unsupported("model: type", type);
  }
  return ReadSections(document,
                      {{"decoder", &ReadDecoders},
                       {"normalizer", &ReadNormalizers},
                       {"pre_tokenizer", &ReadPreTokenizers},
                       {"model", &DigestMerges},
                       {"post_processor", &ReadPostProcessors}},
                      pipeline);
}

void ShareVocabulary(const TokenizerPipeline& base, TokenizerPipeline& pipeline) {
  pipeline.bpe = base.bpe;
  pipeline.texts = TokenTexts::Over(base.texts);
  pipeline.longest_token_bytes = base.longest_token_bytes;
}

// Reads an adapter's tokenizer.json, but for its added tokens.
absl::Status ReadStepsOver(const TokenizerPipeline& base, const json& document,
                           TokenizerPipeline& pipeline) {
  RETURN_IF_ERROR(ReadSteps(document, pipeline));
  if (pipeline.merges_digest != base.merges_digest ||
      pipeline.texts.options() != base.texts.options()) {
    return ReadSections(document, {{"model", &ReadModel}}, pipeline);
  }
  ShareVocabulary(base, pipeline);
  return absl::OkStatus();
}

using AddedTokenList = std::map<int32_t, AddedTokenEntry>;

// Each of these three takes the file of that name, and brings `tokens` up to date with it.

absl::Status FromTokenizerJson(const json& document, const Vocabulary& base,
                               AddedTokenList& tokens) {
  tokens.clear();
  if (const json& section = Optional(document, "added_tokens"); !section.is_null()) {
    for (const json& listed : List(section)) {
      ASSIGN_OR_RETURN(const int32_t id, ReadId(listed.at("id")));
      ASSIGN_OR_RETURN(tokens[id], ReadAddedToken(listed));
    }
  }
  const json& vocabulary = document.at("model").at("vocab");
  for (const auto& [token, value] : vocabulary.get_ref<const json::object_t&>()) {
    ASSIGN_OR_RETURN(const int32_t id, ReadId(value));
    const auto known = base.find(token);
    if (tokens.contains(id) || (known != base.end() && known->second == id)) continue;
    return Invalid("token ", id, " is ", Excerpt(token),
                   ", which is neither the base model's nor an added token; if the adapter was "
                   "trained with the base model's tokenizer, delete this file");
  }
  return absl::OkStatus();
}

absl::Status FromAddedTokensJson(const json& document, const Vocabulary&, AddedTokenList& tokens) {
  for (const auto& [content, value] : document.items()) {
    ASSIGN_OR_RETURN(const int32_t id, ReadId(value));
    if (tokens[id].content != content) tokens[id] = {.content = content, .normalized = true};
  }
  return absl::OkStatus();
}

absl::Status FromTokenizerConfig(const json& document, const Vocabulary&, AddedTokenList& tokens) {
  for (const auto& [key, listed] : Optional(document, "added_tokens_decoder").items()) {
    ASSIGN_OR_RETURN(const int32_t id, ReadId(json::parse(key)));
    ASSIGN_OR_RETURN(tokens[id], ReadAddedToken(listed));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<TokenizerPipeline>> ReadAdapterTokenizer(
    const TokenizerPipeline& base, const std::filesystem::path& folder) {
  TokenizerPipeline pipeline{.normalizers = base.normalizers,
                             .pre_tokenizers = base.pre_tokenizers,
                             .prefix_ids = base.prefix_ids,
                             .suffix_ids = base.suffix_ids,
                             .merges_digest = base.merges_digest,
                             .description = base.description,
                             .max_shrinkage = base.max_shrinkage};
  ShareVocabulary(base, pipeline);
  AddedTokenList tokens = base.added_tokens;
  const auto& [whole, ids, config] = kAddedTokenFiles;
  for (const auto& [name, read] : {std::pair(whole, &FromTokenizerJson),
                                   {ids, &FromAddedTokensJson},
                                   {config, &FromTokenizerConfig}}) {
    const absl::StatusOr<json> document = ReadJsonObject(folder / name, kMaxTokenizerFileBytes);
    if (absl::IsNotFound(document.status())) continue;
    RETURN_IF_ERROR(document.status());
    try {
      RETURN_IF_ERROR(WithContext(read(*document, base.bpe->vocabulary(), tokens), name));
    } catch (const json::exception& error) {
      return Invalid(name, ": malformed: ", Printable(error.what()));
    }
    if (name != whole) continue;
    // This file says all. It is what the trainer ran, so no tokenizer class changes it.
    pipeline = TokenizerPipeline();
    RETURN_IF_ERROR(WithContext(ReadStepsOver(base, *document, pipeline), name));
    break;
  }
  std::erase_if(tokens, [](const auto& entry) { return entry.second.content.empty(); });
  if (tokens == base.added_tokens && pipeline.description == base.description &&
      pipeline.merges_digest == base.merges_digest) {
    return std::nullopt;
  }
  for (const auto& [id, token] : tokens) AddToken(id, token, pipeline);
  return pipeline;
}

absl::StatusOr<TokenizerPipeline> ReadTokenizerJson(const std::filesystem::path& folder) {
  constexpr char kFile[] = "tokenizer.json";
  ASSIGN_OR_RETURN(json document, ReadJsonObject(folder / kFile, kMaxTokenizerFileBytes));
  RETURN_IF_ERROR(ApplyTokenizerClass(folder, document));
  TokenizerPipeline pipeline;
  RETURN_IF_ERROR(WithContext(ReadSteps(document, pipeline), kFile));
  RETURN_IF_ERROR(WithContext(
      ReadSections(document, {{"model", &ReadModel}, {"added_tokens", &ReadAddedTokens}}, pipeline),
      kFile));
  return pipeline;
}

}  // namespace loraplex
