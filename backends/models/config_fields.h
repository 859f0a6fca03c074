#ifndef LORAPLEX_BACKENDS_MODELS_CONFIG_FIELDS_H_
#define LORAPLEX_BACKENDS_MODELS_CONFIG_FIELDS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace loraplex {

// ConfigFields reads an object in a config file. A field that is absent or null gives its fallback.
// A bad one gives a harmless value and sets status(), so a reader checks once, at its end. Copies
// and nested objects share that status.
class ConfigFields {
 public:
  static constexpr int64_t kMaxFileBytes = 512 << 10;

  static absl::StatusOr<ConfigFields> Read(const std::filesystem::path& path);

  // Returns the first failure, which names the file, the field and its value.
  const absl::Status& status() const;
  void Fail(const std::string& key, std::string_view problem) const;

  // Returns whether the field is there and not null.
  bool Has(const std::string& key) const;
  // Returns whether the field is neither absent, null, false, zero nor empty.
  bool IsOn(const std::string& key) const;
  bool IsFlag(const std::string& key) const;
  bool IsText(const std::string& key) const;
  bool IsObject(const std::string& key) const;
  // Returns the keys in the file's order.
  std::vector<std::string> Keys() const;
  // Returns the object as JSON, without spaces.
  std::string Dump() const;

  // Without a fallback, a number is required. A count is a whole number from `least` to `most`.
  int64_t Count(const std::string& key, std::optional<int64_t> fallback = std::nullopt,
                int64_t least = 1, int64_t most = INT32_MAX) const;
  int64_t CountUpTo(const std::string& key, int64_t most) const {
    return Count(key, std::nullopt, 1, most);
  }
  double Number(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  double Positive(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  bool Flag(const std::string& key, bool fallback = false) const;
  std::string Text(const std::string& key, std::string_view fallback = "") const;
  // In these three, a lone value counts as a list of one.
  std::vector<float> Positives(const std::string& key) const;
  std::vector<int32_t> Indices(const std::string& key) const;
  std::vector<std::string> Texts(const std::string& key) const;
  ConfigFields Object(const std::string& key) const;

  // Returns the same object, in which a field that is absent has its value from `defaults`, the
  // text of a JSON object. A field that is null stays so, unless its default is an object.
  ConfigFields WithDefaults(std::string_view defaults) const;

 private:
  struct File;

  ConfigFields(std::shared_ptr<File> file, const nlohmann::ordered_json* object, std::string path);
  const nlohmann::ordered_json& Find(const std::string& key) const;

  std::shared_ptr<File> file_;
  const nlohmann::ordered_json* object_;
  std::string path_;
  const nlohmann::ordered_json* defaults_ = nullptr;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_MODELS_CONFIG_FIELDS_H_
