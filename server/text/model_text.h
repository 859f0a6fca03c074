#ifndef LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_
#define LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/adapters/adapter_store.h"
#include "engine/adapters/adapter_version.h"
#include "server/text/answers/answer_format.h"
#include "server/text/chat_template.h"
#include "server/text/generation_config.h"
#include "server/text/tasks/classifier_config.h"
#include "server/text/tasks/embedding_config.h"
#include "server/text/tokenizer.h"

// Besides its weights, the folder of a model or an adapter has files that say where an answer
// starts and ends: a tokenizer, a chat template, end tokens and defaults for sampling. Others
// name a head's labels, or say how to embed. Together these are called the folder's text. They are
// read once, with the model or with a version of an adapter, and every request on either front
// takes them from here.

namespace loraplex {

// The result of looking for a folder's chat template. It holds null if the folder has none, and an
// error if the template cannot be used.
using FoundTemplate = absl::StatusOr<std::shared_ptr<const ChatTemplate>>;

// The same for the way in which a folder's model writes reasoning and tool calls.
using FoundFormat = absl::StatusOr<std::shared_ptr<const AnswerFormat>>;

struct TextOptions {
  // The Jinja file that --chat_template names. The path is empty without that flag.
  std::filesystem::path chat_template;
  // Whether generation_config.json gives defaults for sampling. Its end tokens count either way.
  bool sampling_defaults = true;
};

// The text of the base model.
struct ModelText {
  // The tokenizer is null if the model serves only token ids.
  std::shared_ptr<const Tokenizer> tokenizer;
  // If this holds an error, chat requests fail with it.
  FoundTemplate chat_template = nullptr;
  // The end tokens here include the tokenizer's, but not those of config.json.
  GenerationConfig generation;
  // The checkpoint's own template, if TextOptions::chat_template has taken its place.
  std::optional<std::string> replaced_template;
  std::filesystem::path folder;
  TextOptions options;
  FoundFormat answer_format = nullptr;
  // The JSON of the folder's response template, if it has one.
  std::string response_template;
  // If this holds an error, requests to embed fail with it.
  absl::StatusOr<EmbeddingConfig> embedding = EmbeddingConfig();
  std::optional<int32_t> pad_token;
};

// Reads the model's text from `folder`, except for `tokenizer`, which the caller has loaded from
// there. If the checkpoint's own chat template cannot be used, the read still succeeds, and
// ModelText::chat_template holds the error.
absl::StatusOr<ModelText> ReadModelText(const std::filesystem::path& folder,
                                        std::shared_ptr<const Tokenizer> tokenizer,
                                        const TextOptions& options = {});

// The parts of the model's text that an adapter's folder changes.
struct AdapterText {
  // The tokenizer is null if the adapter uses the base model's.
  std::shared_ptr<const Tokenizer> tokenizer;
  FoundTemplate chat_template = nullptr;
  // The end tokens here are only those that the ModelText lacks.
  GenerationConfig generation;
  // This holds null if the adapter answers as the model does.
  FoundFormat answer_format = nullptr;
  // This is set if the adapter classifies, and then has a label for each output.
  std::shared_ptr<const ClassifierConfig> classifier;
  // This is set if the folder has files of sentence-transformers, which replace the model's.
  std::optional<EmbeddingConfig> embedding;
};

// Reads the text of adapters. Files that many adapters have in common, such as copies of the base
// model's, are parsed only once. Thread-safe.
class AdapterTexts {
 public:
  // `base` must outlive this object and every text that this object has read. If `base` has no
  // tokenizer, no adapter gets a tokenizer or a template.
  explicit AdapterTexts(const ModelText& base) : base_(base) {}

  // Reads the AdapterText of `folder`, as an attachment that the adapter store keeps with the
  // adapter's version (see AdapterStoreOptions::read_attachment). The attachment's fingerprint
  // covers everything that was read, and does not depend on the TextOptions. `overrides` is empty,
  // or what OverrideClassifierConfig() takes.
  absl::StatusOr<AdapterAttachment> Read(const std::filesystem::path& folder,
                                         std::string_view overrides, const AdapterInfo& info);

  // Returns the text that Read() attached to `version`. The result lasts as long as the version.
  static const AdapterText& Of(const AdapterVersion& version);

 private:
  // The digests of a folder's files, by kind. A digest is empty if the folder has no file of that
  // kind.
  struct Digests {
    std::string tokenizer;
    std::string chat;
    std::string generation;

    auto operator<=>(const Digests&) const = default;
  };

  // Reads the parts that do not depend on the adapter's task.
  absl::StatusOr<AdapterAttachment> ReadCommonParts(const std::filesystem::path& folder);
  absl::StatusOr<std::optional<int32_t>> LikelyPadToken(const std::filesystem::path& folder,
                                                        const AdapterText& text) const;
  static absl::StatusOr<Digests> DigestsOf(const std::filesystem::path& folder);
  absl::StatusOr<AdapterAttachment> Parse(const std::filesystem::path& folder,
                                          const Digests& digests) const;
  FoundTemplate TemplateOf(const std::filesystem::path& folder) const;
  FoundFormat FormatOf(const std::string& response_template, const FoundTemplate& own) const;

  const ModelText& base_;
  std::mutex mutex_;
  std::map<Digests, AdapterAttachment> recent_;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_TEXT_MODEL_TEXT_H_
