#include "server/adapter_tokenizers.h"

#include <algorithm>
#include <any>
#include <utility>

#include "common/read_only_file.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "server/text/tokenizer_files.h"

namespace loraplex {
namespace {

constexpr size_t kMaxRemembered = 64;

// Empty if the folder has none of the files.
absl::StatusOr<std::string> DigestOfFiles(const std::filesystem::path& folder) {
  constexpr int64_t kChunkBytes = 64 << 10;
  std::string digest;
  for (const char* name : kAddedTokenFiles) {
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

AdapterAttachment Attach(std::shared_ptr<const Tokenizer> tokenizer) {
  if (!tokenizer) return {};
  std::string fingerprint = tokenizer->DescribeAddedTokens();
  return {std::move(tokenizer), std::move(fingerprint)};
}

}  // namespace

absl::StatusOr<AdapterAttachment> AdapterTokenizers::Read(const std::filesystem::path& folder) {
  if (!base_) return AdapterAttachment();
  ASSIGN_OR_RETURN(const std::string digest, DigestOfFiles(folder));
  if (digest.empty()) return AdapterAttachment();
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = recent_.find(digest); found != recent_.end()) {
      return Attach(found->second);
    }
  }
  ASSIGN_OR_RETURN(std::shared_ptr<const Tokenizer> tokenizer, base_->WithAddedTokensOf(folder));
  // Files that changed meanwhile must not be remembered under their old digest.
  if (DigestOfFiles(folder).value_or("") == digest) {
    const std::lock_guard lock(mutex_);
    if (recent_.size() == kMaxRemembered) recent_.clear();
    recent_[digest] = tokenizer;
  }
  return Attach(std::move(tokenizer));
}

std::shared_ptr<const Tokenizer> AdapterTokenizers::Of(const AdapterVersion& version) {
  const auto* tokenizer = std::any_cast<std::shared_ptr<const Tokenizer>>(&version.attachment);
  return tokenizer ? *tokenizer : nullptr;
}

}  // namespace loraplex
