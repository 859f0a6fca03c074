#ifndef LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_
#define LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "engine/adapter_store.h"
#include "engine/adapter_version.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// Gives an adapter whose folder has added tokens of its own a tokenizer that knows them. Files that
// many adapters share, as copies of the base's are, are parsed once. Thread-safe.
class AdapterTokenizers {
 public:
  // With a null `base`, no adapter has a tokenizer.
  explicit AdapterTokenizers(std::shared_ptr<const Tokenizer> base) : base_(std::move(base)) {}

  // For AdapterStoreOptions::read_attachment.
  absl::StatusOr<AdapterAttachment> Read(const std::filesystem::path& folder);

  // Null if the base's tokenizer is the version's.
  static std::shared_ptr<const Tokenizer> Of(const AdapterVersion& version);

 private:
  const std::shared_ptr<const Tokenizer> base_;
  std::mutex mutex_;
  // By a digest of the files. An empty pointer is the base's.
  absl::flat_hash_map<std::string, std::shared_ptr<const Tokenizer>> recent_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_
