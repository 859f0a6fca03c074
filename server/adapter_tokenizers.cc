#include "server/adapter_tokenizers.h"

#include <algorithm>
#include <any>
#include <span>
#include <utility>

#include "common/read_only_file.h"
#include "common/sha256.h"
#include "common/status_macros.h"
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

// Of the files of the added tokens, and of the chat template.
absl::StatusOr<std::pair<std::string, std::string>> Digests(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(std::string tokens, DigestOfFiles(folder, kAddedTokenFiles));
  ASSIGN_OR_RETURN(std::string chat, DigestOfFiles(folder, kChatTemplateFiles));
  return std::pair(std::move(tokens), std::move(chat));
}

AdapterAttachment Attach(const AdapterText& text) {
  return {text,
          (text.tokenizer ? text.tokenizer->DescribeAddedTokens() : "") + text.template_digest};
}

}  // namespace

absl::StatusOr<AdapterAttachment> AdapterTokenizers::Read(const std::filesystem::path& folder) {
  if (!base_) return AdapterAttachment();
  for (int reads = 0; reads < kMaxReads; ++reads) {
    ASSIGN_OR_RETURN(const auto digests, Digests(folder));
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = recent_.find(digests); found != recent_.end()) {
        return Attach(found->second);
      }
    }
    AdapterText text;
    if (!digests.first.empty()) {
      ASSIGN_OR_RETURN(text.tokenizer, base_->WithAddedTokensOf(folder));
    }
    if (!digests.second.empty())
      text.chat_template = ChatTemplate::FromFolder(folder, base_folder_);
    if (!text.chat_template.ok() || *text.chat_template) text.template_digest = digests.second;
    // Files that changed meanwhile must not go by their old digests.
    if (const auto after = Digests(folder); !after.ok() || *after != digests) continue;
    const std::lock_guard lock(mutex_);
    if (recent_.size() == kMaxRemembered) recent_.clear();
    recent_[digests] = text;
    return Attach(text);
  }
  return Invalid("its tokenizer's files changed while they were read, ", kMaxReads,
                 " times in a row");
}

const AdapterText& AdapterTokenizers::Of(const AdapterVersion& version) {
  static const AdapterText* const none = new AdapterText;
  const auto* text = std::any_cast<AdapterText>(&version.attachment);
  return text != nullptr ? *text : *none;
}

}  // namespace loraplex
