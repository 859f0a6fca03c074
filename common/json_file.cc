#include "common/json_file.h"

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/status_macros.h"
#include "common/whole_file.h"

namespace loraplex {
namespace {

using nlohmann::json;

// A first pass that finds what the library's own parser lets through.
class StructureCheck final : public nlohmann::json_sax<json> {
 public:
  const std::string& error() const { return error_; }

  bool start_object(size_t) override { return Enter(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }
  bool key(std::string& name) override {
    if (keys_.back().insert(name).second) return true;
    error_ = absl::StrCat("duplicate key ", Excerpt(name));
    return false;
  }
  bool parse_error(size_t byte, const std::string&, const json::exception&) override {
    error_ = absl::StrCat("not valid JSON at byte ", byte);
    return false;
  }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(binary_t&) override { return true; }

 private:
  bool Enter() {
    keys_.emplace_back();
    if (std::ssize(keys_) <= kMaxJsonDepth) return true;
    error_ = absl::StrCat("JSON nested more than ", kMaxJsonDepth, " deep");
    return false;
  }
  bool Leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<absl::flat_hash_set<std::string>> keys_;
  std::string error_;
};

template <typename Json>
absl::StatusOr<Json> Parse(std::string_view text) {
  if (StructureCheck check; !json::sax_parse(text, &check)) return Invalid(check.error());
  Json document = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) return Invalid("not a JSON object");
  return document;
}

template <typename Json>
absl::StatusOr<Json> Read(const std::filesystem::path& path, int64_t max_bytes) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, max_bytes));
  absl::StatusOr<Json> document = Parse<Json>(text);
  RETURN_IF_ERROR(WithContext(document.status(), path.filename().string()));
  return document;
}

}  // namespace

absl::StatusOr<json> ParseJsonObject(std::string_view text) { return Parse<json>(text); }

absl::StatusOr<json> ReadJsonObject(const std::filesystem::path& path, int64_t max_bytes) {
  return Read<json>(path, max_bytes);
}

absl::StatusOr<nlohmann::ordered_json> ReadOrderedJsonObject(const std::filesystem::path& path,
                                                             int64_t max_bytes) {
  return Read<nlohmann::ordered_json>(path, max_bytes);
}

std::string Excerpt(const json& value) {
  constexpr size_t kMaxLength = 200;
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

}  // namespace loraplex
