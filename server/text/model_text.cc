#include "server/text/model_text.h"

#include <algorithm>
#include <any>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/read_only_file.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "server/text/chat_files.h"
#include "server/text/tokenizer_config.h"
#include "server/text/tokenizer_files.h"

namespace loraplex {
namespace {

constexpr size_t kMaxRemembered = 64;
constexpr int kMaxReads = 3;

// Empty if the folder has none of the files.
absl::StatusOr<std::string> DigestOfFiles(const std::filesystem::path& folder,
                                          std::span<const char* const> names) {
  constexpr int64_t kChunkBytes = 64 << 10;
  std::string digest;
  for (const char* name : names) {
    const absl::StatusOr<ReadOnlyFile> file = ReadOnlyFile::Open(folder / name);
    if (absl::IsNotFound(file.status())) continue;
    RETURN_IF_ERROR(file.status());
    if (file->size() > kMaxTokenizerFileBytes) {
      return Invalid(name, ": larger than ", kMaxTokenizerFileBytes, " bytes");
    }
    digest = HexSha256(absl::StrCat(digest, name));
    for (int64_t offset = 0; offset < file->size(); offset += kChunkBytes) {
      std::string chunk(std::min(kChunkBytes, file->size() - offset), '\0');
      RETURN_IF_ERROR(file->Read(offset, std::ssize(chunk), chunk.data()));
      digest = HexSha256(digest.append(chunk));
    }
  }
  return digest;
}

// Trainers such as TRL may name an end token only to the tokenizer. And a generation_config.json
// may lack the token that follows a call, after which the model would make up the tool's result.
absl::Status AddEndTokens(const std::filesystem::path& folder, const Tokenizer& tokenizer,
                          const FoundFormat& format, std::vector<int32_t>& end_tokens) {
  SpecialTokens named;
  RETURN_IF_ERROR(ReadSpecialTokens(folder, named));
  std::vector<std::string_view> spellings;
  if (format.ok() && *format) spellings = (*format)->end_tokens;
  if (const std::optional<std::string>& text = named["eos_token"]) spellings.push_back(*text);
  for (const std::string_view spelling : spellings) {
    const std::optional<int32_t> id = tokenizer.IdOf(spelling);
    if (id && std::ranges::count(end_tokens, *id) == 0) end_tokens.push_back(*id);
  }
  return absl::OkStatus();
}

// The folder's template, without the line ends that Jinja ignores and that a copy may change.
std::optional<std::string> ComparableTemplate(const std::filesystem::path& folder) {
  const absl::StatusOr<std::optional<TemplateSource>> source = FindTemplateSource(folder);
  if (!source.ok() || !*source) return std::nullopt;
  const std::string text = absl::StrReplaceAll((*source)->text, {{"\r\n", "\n"}});
  return std::string(absl::StripSuffix(text, "\n"));
}

const ChatTemplate* Usable(const FoundTemplate& found) {
  return found.ok() ? found->get() : nullptr;
}

FoundFormat ChooseFormat(std::string_view response_template, const ChatTemplate* chat) {
  return ChooseAnswerFormat(response_template, chat ? chat->source() : std::string_view(),
                            chat ? chat->end_token() : "");
}

}  // namespace

absl::StatusOr<ModelText> ReadModelText(const std::filesystem::path& folder,
                                        std::shared_ptr<const Tokenizer> tokenizer,
                                        const TextOptions& options) {
  ModelText text{.tokenizer = std::move(tokenizer), .folder = folder, .options = options};
  ASSIGN_OR_RETURN(text.generation, ReadGenerationConfig(folder, options.sampling_defaults));
  if (!options.chat_template.empty()) {
    text.chat_template = ChatTemplate::FromFile(options.chat_template, folder);
    RETURN_IF_ERROR(WithContext(text.chat_template.status(), "--chat_template"));
    text.replaced_template = ComparableTemplate(folder);
  } else if (text.tokenizer) {
    text.chat_template = ChatTemplate::FromFolder(folder);
  }
  if (text.tokenizer) {
    ASSIGN_OR_RETURN(text.response_template, ReadResponseTemplate(folder));
    text.answer_format = ChooseFormat(text.response_template, Usable(text.chat_template));
    RETURN_IF_ERROR(
        AddEndTokens(folder, *text.tokenizer, text.answer_format, text.generation.end_tokens));
  }
  text.pad_token = ReadModelPadToken(folder);
  if (const auto embedding = ReadEmbeddingConfig(folder); !embedding.ok()) {
    text.embedding = embedding.status();
  } else if (*embedding) {
    text.embedding = **embedding;
  }
  return text;
}

absl::StatusOr<AdapterAttachment> AdapterTexts::Read(const std::filesystem::path& folder,
                                                     std::string_view overrides,
                                                     const AdapterInfo& info) {
  ASSIGN_OR_RETURN(AdapterAttachment attachment, ReadCommonParts(folder));
  auto& text = std::any_cast<AdapterText&>(attachment.value);
  if (info.labels > 0) {
    ASSIGN_OR_RETURN(const std::optional<int32_t> pad_token, LikelyPadToken(folder, text));
    ASSIGN_OR_RETURN(ClassifierConfig classifier, ReadClassifierConfig(folder, pad_token));
    attachment.fingerprint += classifier.Fingerprint();
    if (!overrides.empty()) RETURN_IF_ERROR(OverrideClassifierConfig(overrides, classifier));
    RETURN_IF_ERROR(FitLabels(info.labels, classifier));
    text.classifier = std::make_shared<const ClassifierConfig>(std::move(classifier));
  } else if (!overrides.empty()) {
    return Invalid("has no head, so its manifest entry can have none of ",
                   absl::StrJoin(kClassifierFields, ", "));
  } else {
    ASSIGN_OR_RETURN(text.embedding, ReadEmbeddingConfig(folder));
    attachment.embeds = text.embedding.has_value();
    if (text.embedding) attachment.fingerprint += text.embedding->Fingerprint();
  }
  if (attachment.embeds || info.task != AdapterTask::kGenerate) {
    RETURN_IF_ERROR(CheckAttentionIsCausal(folder));
  }
  return attachment;
}

// A trainer cannot batch inputs unless the model has a pad token, so it sets the tokenizer's. PEFT
// does not save that.
absl::StatusOr<std::optional<int32_t>> AdapterTexts::LikelyPadToken(
    const std::filesystem::path& folder, const AdapterText& text) const {
  if (base_.pad_token || !base_.tokenizer) return base_.pad_token;
  ASSIGN_OR_RETURN(TokenizerConfig config, ReadTokenizerConfig(folder));
  const std::optional<std::string>& spelling = config.named_tokens["pad_token"];
  if (!spelling) return std::optional<int32_t>();
  return (text.tokenizer ? text.tokenizer : base_.tokenizer)->IdOf(*spelling);
}

absl::StatusOr<AdapterAttachment> AdapterTexts::ReadCommonParts(
    const std::filesystem::path& folder) {
  for (int reads = 0; reads < kMaxReads; ++reads) {
    ASSIGN_OR_RETURN(const Digests digests, DigestsOf(folder));
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = recent_.find(digests); found != recent_.end()) return found->second;
    }
    absl::StatusOr<AdapterAttachment> attachment = Parse(folder, digests);
    // Files that changed meanwhile must not go by their old digests.
    if (const auto after = DigestsOf(folder); !after.ok() || *after != digests) continue;
    RETURN_IF_ERROR(attachment.status());
    const std::lock_guard lock(mutex_);
    if (recent_.size() == kMaxRemembered) recent_.clear();
    recent_[digests] = *attachment;
    return attachment;
  }
  return Invalid("its tokenizer's files changed while they were read, ", kMaxReads,
                 " times in a row");
}

const AdapterText& AdapterTexts::Of(const AdapterVersion& version) {
  static const AdapterText* const none = new AdapterText;
  const auto* text = std::any_cast<AdapterText>(&version.attachment);
  return text != nullptr ? *text : *none;
}

absl::StatusOr<AdapterTexts::Digests> AdapterTexts::DigestsOf(const std::filesystem::path& folder) {
  constexpr const char* kGenerationFiles[] = {kGenerationConfigFile};
  Digests digests;
  ASSIGN_OR_RETURN(digests.tokenizer, DigestOfFiles(folder, kAddedTokenFiles));
  ASSIGN_OR_RETURN(digests.chat, DigestOfFiles(folder, kChatTemplateFiles));
  ASSIGN_OR_RETURN(digests.generation, DigestOfFiles(folder, kGenerationFiles));
  return digests;
}

absl::StatusOr<AdapterAttachment> AdapterTexts::Parse(const std::filesystem::path& folder,
                                                      const Digests& digests) const {
  AdapterText text;
  ASSIGN_OR_RETURN(text.generation, ReadGenerationConfig(folder, base_.options.sampling_defaults));
  std::vector<int32_t>& end_tokens = text.generation.end_tokens;
  if (base_.tokenizer) {
    if (!digests.tokenizer.empty()) {
      ASSIGN_OR_RETURN(text.tokenizer, base_.tokenizer->ForAdapter(folder));
    }
    text.chat_template = TemplateOf(folder);
    ASSIGN_OR_RETURN(const std::string response_template, ReadResponseTemplate(folder));
    text.answer_format = FormatOf(response_template, text.chat_template);
    const Tokenizer& tokenizer = text.tokenizer ? *text.tokenizer : *base_.tokenizer;
    RETURN_IF_ERROR(AddEndTokens(folder, tokenizer, text.answer_format, end_tokens));
  }
  std::erase_if(end_tokens, [this](int32_t token) {
    return std::ranges::count(base_.generation.end_tokens, token) > 0;
  });
  const bool has_template = !text.chat_template.ok() || *text.chat_template ||
                            !text.answer_format.ok() || *text.answer_format;
  std::string fingerprint = absl::StrCat(text.tokenizer ? text.tokenizer->Describe() : "",
                                         has_template ? digests.chat : "", digests.generation,
                                         absl::StrJoin(end_tokens, " "));
  return AdapterAttachment{std::move(text), std::move(fingerprint)};
}

FoundFormat AdapterTexts::FormatOf(const std::string& response_template,
                                   const FoundTemplate& own) const {
  const ChatTemplate* base_chat = Usable(base_.chat_template);
  const ChatTemplate* chat = Usable(own) ? Usable(own) : base_chat;
  const bool has_same_chat =
      chat == base_chat ||
      (base_chat && absl::StripTrailingAsciiWhitespace(chat->source()) ==
                        absl::StripTrailingAsciiWhitespace(base_chat->source()));
  if (has_same_chat &&
      (response_template.empty() || response_template == base_.response_template)) {
    return nullptr;
  }
  return ChooseFormat(response_template, chat);
}

FoundTemplate AdapterTexts::TemplateOf(const std::filesystem::path& folder) const {
  // Trainers save the base's template with every adapter, and a mere copy gives way to the flag.
  if (base_.replaced_template && base_.replaced_template == ComparableTemplate(folder)) {
    return (*base_.chat_template)->WithTokensOf(folder);
  }
  return ChatTemplate::FromFolder(folder, base_.folder);
}

}  // namespace loraplex
