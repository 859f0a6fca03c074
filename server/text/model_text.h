#ifndef LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_
#define LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_store.h"
#include "engine/adapters/adapter_version.h"
#include "server/text/chat_template.h"
#include "server/text/generation_config.h"
#include "server/text/tokenizer.h"

// Besides weights, a folder says where an answer starts and ends: it has a tokenizer, a chat
// template, end tokens and defaults for sampling. These are read once, with the model or with an
// adapter's version, and every request on either front takes them from here.

namespace loraplex {

// A folder's chat template: null if it has none, or why it cannot be used.
using FoundTemplate = absl::StatusOr<std::shared_ptr<const ChatTemplate>>;

struct TextOptions {
  // The Jinja file of --chat_template. May be empty.
  std::filesystem::path chat_template;
  // Whether generation_config.json gives defaults. Its end tokens count either way.
  bool sampling_defaults = true;
};

struct ModelText {
  // Null if only token ids are served.
  std::shared_ptr<const Tokenizer> tokenizer;
  // An error is what chat requests are told.
  FoundTemplate chat_template = nullptr;
  // Its end tokens include the tokenizer's, but not those of config.json.
  GenerationConfig generation;
  // The checkpoint's own template, if TextOptions::chat_template has taken its place.
  std::optional<std::string> replaced_template;
  std::filesystem::path folder;
  TextOptions options;
};

// Reads the rest of the model that `tokenizer` was loaded from. A template of the checkpoint's own
// that cannot be used is no failure.
absl::StatusOr<ModelText> ReadModelText(const std::filesystem::path& folder,
                                        std::shared_ptr<const Tokenizer> tokenizer,
                                        const TextOptions& options = {});

// What an adapter's folder changes of the model's text.
struct AdapterText {
  // Null if the base's is the adapter's.
  std::shared_ptr<const Tokenizer> tokenizer;
  FoundTemplate chat_template = nullptr;
  // Its end tokens are only those that the ModelText lacks.
  GenerationConfig generation;
};

// Reads the text of adapters. Files that many adapters share, as copies of the base's are, are
// parsed once. Thread-safe.
class AdapterTexts {
 public:
  // `base` must outlive this object and every text that it has read. If it has no tokenizer, no
  // adapter has a tokenizer or a template.
  explicit AdapterTexts(const ModelText& base) : base_(base) {}

  // Serves as AdapterStoreOptions::read_attachment. The fingerprint covers all that was read, and
  // does not depend on the TextOptions.
  absl::StatusOr<AdapterAttachment> Read(const std::filesystem::path& folder);

  // The result lasts as long as the version.
  static const AdapterText& Of(const AdapterVersion& version);

 private:
  // Each is empty if the folder has none of those files.
  struct Digests {
    std::string tokenizer;
    std::string chat;
    std::string generation;

    auto operator<=>(const Digests&) const = default;
  };

  static absl::StatusOr<Digests> DigestsOf(const std::filesystem::path& folder);
  absl::StatusOr<AdapterAttachment> Parse(const std::filesystem::path& folder,
                                          const Digests& digests) const;
  FoundTemplate TemplateOf(const std::filesystem::path& folder) const;

  const ModelText& base_;
  std::mutex mutex_;
  std::map<Digests, AdapterAttachment> recent_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_
