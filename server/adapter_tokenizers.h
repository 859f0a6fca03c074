#ifndef LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_
#define LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "engine/adapter_store.h"
#include "engine/adapter_version.h"
#include "server/text/chat_template.h"
#include "server/text/tokenizer.h"

namespace loraplex {

// A folder's chat template: null if it has none, or why it cannot be used.
using FoundTemplate = absl::StatusOr<std::shared_ptr<const ChatTemplate>>;

// What an adapter's folder changes in how text becomes tokens.
struct AdapterText {
  // Null if the base's is the adapter's.
  std::shared_ptr<const Tokenizer> tokenizer;
  FoundTemplate chat_template = nullptr;
  // Of the files that give the template. Empty if the folder has none.
  std::string template_digest;
};

// Gives an adapter whose folder has added tokens of its own a tokenizer that knows them, and reads
// its chat template. Files that many adapters share, as copies of the base's are, are parsed once.
// Thread-safe.
class AdapterTokenizers {
 public:
  // With a null `base`, no adapter has a tokenizer or a template. `base_folder` supplies the
  // special tokens that a template's own folder does not name.
  AdapterTokenizers(std::shared_ptr<const Tokenizer> base, std::filesystem::path base_folder)
      : base_(std::move(base)), base_folder_(std::move(base_folder)) {}

  // For AdapterStoreOptions::read_attachment.
  absl::StatusOr<AdapterAttachment> Read(const std::filesystem::path& folder);

  // Lasts as long as the version.
  static const AdapterText& Of(const AdapterVersion& version);

 private:
  const std::shared_ptr<const Tokenizer> base_;
  const std::filesystem::path base_folder_;
  std::mutex mutex_;
  // By the digests of the files.
  absl::flat_hash_map<std::pair<std::string, std::string>, AdapterText> recent_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_ADAPTER_TOKENIZERS_H_
