#include "server/ops/tenants_file.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "common/byte_units.h"
#include "common/ordered_json.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"

namespace loraplex {
namespace {

constexpr std::string_view kKeyNamePrefix = "key-";
constexpr size_t kKeyNameDigits = 16;
constexpr size_t kMaxNameBytes = 128;
constexpr double kLeastWeight = 0.001;
constexpr int64_t kMostWeight = 1'000'000;
// A double holds every whole number up to this.
constexpr int64_t kMostCount = int64_t{1} << 53;

absl::Status CheckName(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes || name.starts_with('/') ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Invalid("a name has 1 to ", kMaxNameBytes,
                   " bytes, no control character, and no slash at its start");
  }
  if (absl::ConsumePrefix(&name, kKeyNamePrefix) && name.size() == kKeyNameDigits &&
      std::ranges::all_of(name, absl::ascii_isxdigit)) {
    return Invalid("names of this form are those of API keys");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadCount(const OrderedJson& value, int64_t least, int64_t most) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number >= least && number <= most && number == std::trunc(number)) {
    return static_cast<int64_t>(number);
  }
  return Invalid("must be a whole number from ", least, " to ", most);
}

absl::StatusOr<int64_t> ReadBytes(const OrderedJson& value) {
  if (value.is_number()) return ReadCount(value, 0, kMostCount);
  int64_t bytes = 0;
  if (value.is_string() && ParseBytes(value.get_ref<const std::string&>(), &bytes)) return bytes;
  return Invalid("must be a number of bytes, or a text such as \"10GiB\" with KiB, MiB or GiB");
}

absl::StatusOr<std::vector<std::string>> ReadTexts(const OrderedJson& list) {
  if (!list.is_array()) return Invalid("must be a list of strings");
  std::vector<std::string> texts;
  texts.reserve(list.size());
  for (const OrderedJson& text : list) {
    if (!text.is_string()) return Invalid("must be a list of strings");
    texts.push_back(text.get<std::string>());
  }
  return texts;
}

// A pattern that is no id, with its stars taken as letters, could never match one.
absl::StatusOr<std::vector<std::string>> ReadPatterns(const OrderedJson& list) {
  ASSIGN_OR_RETURN(std::vector<std::string> patterns, ReadTexts(list));
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (CheckAdapterId(patterns[i]).ok()) continue;
    return Invalid("item ", i, " can match no adapter id, which has at most 255 bytes, no control ",
                   "character, and no empty, \".\" or \"..\" part between slashes");
  }
  return patterns;
}

absl::StatusOr<std::vector<Sha256Digest>> ReadDigests(const OrderedJson& list) {
  ASSIGN_OR_RETURN(const std::vector<std::string> texts, ReadTexts(list));
  std::vector<Sha256Digest> digests(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    std::string bytes;
    if (!absl::HexStringToBytes(texts[i], &bytes) || bytes.size() != digests[i].size()) {
      return Invalid("item ", i, " must be the 64 hex digits of a key's SHA-256, not the key");
    }
    std::ranges::copy(bytes, digests[i].begin());
    if (digests[i] == Sha256("")) return Invalid("item ", i, " is the digest of an empty key");
  }
  return digests;
}

absl::Status ReadField(std::string_view field, const OrderedJson& value, TenantEntry& entry) {
  Tenant& tenant = entry.tenant;
  if (field == "key_sha256") {
    ASSIGN_OR_RETURN(entry.keys, ReadDigests(value));
  } else if (field == "adapters") {
    ASSIGN_OR_RETURN(tenant.adapters, ReadPatterns(value));
  } else if (field == "upload") {
    ASSIGN_OR_RETURN(tenant.upload, ReadPatterns(value));
  } else if (field == "weight") {
    tenant.weight = value.is_number() ? value.get<double>() : 0;
    if (tenant.weight < kLeastWeight || tenant.weight > kMostWeight) {
      return Invalid("must be a number from ", kLeastWeight, " to ", kMostWeight);
    }
  } else if (field == "max_queued_prompts") {
    ASSIGN_OR_RETURN(const int64_t prompts, ReadCount(value, 1, INT32_MAX));
    tenant.max_queued_prompts = static_cast<int32_t>(prompts);
  } else if (field == "tokens_per_minute") {
    ASSIGN_OR_RETURN(tenant.tokens_per_minute, ReadCount(value, 1, kMostCount));
  } else if (field == "upload_bytes") {
    ASSIGN_OR_RETURN(tenant.upload_bytes, ReadBytes(value));
  } else {
    return Invalid(
        "is unknown; the fields are key_sha256, adapters, upload, weight, max_queued_prompts, "
        "tokens_per_minute and upload_bytes");
  }
  return absl::OkStatus();
}

absl::Status ReadEntry(const OrderedJson& object, TenantEntry& entry) {
  RETURN_IF_ERROR(CheckName(entry.tenant.name));
  if (!object.is_object()) return Invalid("must be an object");
  for (const auto& item : object.items()) {
    const std::string& field = item.key();
    RETURN_IF_ERROR(WithContext(ReadField(field, item.value(), entry), Printable(field, 40)));
  }
  return object.contains("key_sha256") ? absl::OkStatus() : Invalid("key_sha256: is required");
}

std::string Describe(std::string_view name) {
  return absl::StrCat("tenant \"", Printable(name, 60), "\"");
}

}  // namespace

absl::StatusOr<std::vector<TenantEntry>> ParseTenants(std::string_view text) {
  ASSIGN_OR_RETURN(const OrderedJson file, ParseOrderedJson(text));
  if (!file.is_object()) return Invalid("must be a JSON object");
  if (file.contains("version") && !ReadCount(Member(file, "version"), 1, 1).ok()) {
    return Invalid("version: must be 1, the only one that this server reads");
  }
  for (const auto& item : file.items()) {
    if (item.key() == "version" || item.key() == "tenants") continue;
    return Invalid(Printable(item.key(), 40), ": is unknown; the fields are version and tenants");
  }
  const OrderedJson& tenants = Member(file, "tenants");
  if (!tenants.is_object()) return Invalid("tenants: must be an object of tenants by their names");

  std::vector<TenantEntry> entries;
  entries.reserve(tenants.size());
  absl::flat_hash_map<Sha256Digest, size_t> owners;
  for (const auto& item : tenants.items()) {
    TenantEntry& entry = entries.emplace_back();
    entry.tenant.name = item.key();
    RETURN_IF_ERROR(WithContext(ReadEntry(item.value(), entry), Describe(item.key())));
    for (size_t i = 0; i < entry.keys.size(); ++i) {
      const auto [owner, is_new] = owners.try_emplace(entry.keys[i], entries.size() - 1);
      if (is_new) continue;
      return Invalid(Describe(item.key()), ": key_sha256: item ", i, " repeats a key of ",
                     Describe(entries[owner->second].tenant.name));
    }
  }
  return entries;
}

std::string NameOfKey(std::string_view key) {
  // The prefix keeps the name from being a piece of the digest that admits the key.
  const std::string digest = HexSha256(absl::StrCat("loraplex tenant ", key));
  return absl::StrCat(kKeyNamePrefix, digest.substr(0, kKeyNameDigits));
}

}  // namespace loraplex
