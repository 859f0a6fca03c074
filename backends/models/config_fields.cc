#include "backends/models/config_fields.h"

#include <cmath>
#include <limits>
#include <list>
#include <span>
#include <utility>

#include "common/json_file.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Json = nlohmann::ordered_json;

// Some tools write whole numbers as 8192.0.
bool IsWhole(const Json& value, int64_t least, int64_t most = INT32_MAX) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= static_cast<double>(least) && number <= static_cast<double>(most) &&
         number == std::floor(number);
}

std::span<const Json> AsList(const Json& value) {
  if (value.is_array()) return value.get_ref<const Json::array_t&>();
  return {&value, value.is_null() ? 0u : 1u};
}

}  // namespace

struct ConfigFields::File {
  std::string name;
  Json root;
  std::list<Json> defaults;
  absl::Status status;
};

absl::StatusOr<ConfigFields> ConfigFields::Read(const std::filesystem::path& path) {
  auto file = std::make_shared<File>();
  file->name = path.filename().string();
  ASSIGN_OR_RETURN(file->root, ReadOrderedJsonObject(path, kMaxFileBytes));
  return ConfigFields(file, &file->root, "");
}

ConfigFields::ConfigFields(std::shared_ptr<File> file, const Json* object, std::string path)
    : file_(std::move(file)), object_(object), path_(std::move(path)) {}

const absl::Status& ConfigFields::status() const { return file_->status; }

void ConfigFields::Fail(const std::string& key, std::string_view problem) const {
  if (!file_->status.ok()) return;
  const std::string value =
      Has(key) ? absl::StrCat(" = ", Excerpt(nlohmann::json::parse(Find(key).dump()))) : "";
  file_->status = Invalid(file_->name, ": ", path_, Printable(key), value, ": ", problem);
}

const Json& ConfigFields::Find(const std::string& key) const {
  static const Json kNull;
  const auto stored = object_->find(key);
  const bool absent = stored == object_->end();
  if (defaults_ != nullptr && (absent || stored->is_null())) {
    const auto assumed = defaults_->find(key);
    if (assumed != defaults_->end() && (absent || assumed->is_object())) return *assumed;
  }
  return absent ? kNull : *stored;
}

bool ConfigFields::Has(const std::string& key) const { return !Find(key).is_null(); }

bool ConfigFields::IsOn(const std::string& key) const {
  const Json& value = Find(key);
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>() != 0;
  return value.is_string() ? !Text(key).empty() : !value.empty();
}

bool ConfigFields::IsFlag(const std::string& key) const { return Find(key).is_boolean(); }

bool ConfigFields::IsText(const std::string& key) const { return Find(key).is_string(); }

bool ConfigFields::IsObject(const std::string& key) const { return Find(key).is_object(); }

std::vector<std::string> ConfigFields::Keys() const {
  std::vector<std::string> keys;
  if (!object_->is_object()) return keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

std::string ConfigFields::Dump() const { return object_->dump(); }

int64_t ConfigFields::Count(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                            int64_t most) const {
  if (!Has(key) && fallback) return *fallback;
  if (IsWhole(Find(key), least, most)) return Find(key).get<int64_t>();
  Fail(key, absl::StrCat("must be a whole number from ", least, " to ", most));
  return 1;
}

double ConfigFields::Number(const std::string& key, std::optional<double> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  if (Find(key).is_number() && std::isfinite(Find(key).get<float>()))
    return Find(key).get<double>();
  Fail(key, "must be a finite number");
  return 1;
}

double ConfigFields::Positive(const std::string& key, std::optional<double> fallback) const {
  const double number = Number(key, fallback);
  // Models compute with it, and with its inverse, in float32.
  if (number >= std::numeric_limits<float>::min()) return number;
  Fail(key, number > 0 ? "is too small for float32" : "must be above zero");
  return 1;
}

bool ConfigFields::Flag(const std::string& key, bool fallback) const {
  if (Find(key).is_boolean()) return Find(key).get<bool>();
  if (Has(key)) Fail(key, "must be true or false");
  return fallback;
}

std::string ConfigFields::Text(const std::string& key, std::string_view fallback) const {
  if (IsText(key)) return Find(key).get<std::string>();
  if (Has(key)) Fail(key, "must be a string");
  return std::string(fallback);
}

std::vector<float> ConfigFields::Positives(const std::string& key) const {
  std::vector<float> numbers;
  for (const Json& value : AsList(Find(key))) {
    if (value.is_number() && std::isnormal(value.get<float>()) && value.get<float>() > 0) {
      numbers.push_back(value.get<float>());
    } else {
      Fail(key, "must be a list of numbers above zero");
    }
  }
  return numbers;
}

std::vector<int32_t> ConfigFields::Indices(const std::string& key) const {
  std::vector<int32_t> indices;
  for (const Json& value : AsList(Find(key))) {
    if (IsWhole(value, 0)) {
      indices.push_back(value.get<int32_t>());
    } else {
      Fail(key, "must be a whole number from 0, or a list of them");
    }
  }
  return indices;
}

std::vector<std::string> ConfigFields::Texts(const std::string& key) const {
  std::vector<std::string> texts;
  for (const Json& value : AsList(Find(key))) {
    if (value.is_string()) {
      texts.push_back(value.get<std::string>());
    } else {
      Fail(key, "must be a string or a list of strings");
    }
  }
  return texts;
}

ConfigFields ConfigFields::Object(const std::string& key) const {
  if (Has(key) && !Find(key).is_object()) Fail(key, "must be an object");
  return {file_, &Find(key), absl::StrCat(path_, Printable(key), ".")};
}

ConfigFields ConfigFields::WithDefaults(std::string_view defaults) const {
  ConfigFields fields = *this;
  fields.defaults_ = &file_->defaults.emplace_back(Json::parse(defaults));
  return fields;
}

}  // namespace loraplex
