#include "server/ops/manifest.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/json_file.h"
#include "common/ordered_json.h"
#include "common/status_macros.h"
#include "common/whole_file.h"
#include "server/text/grammar/enforceable_schema.h"
#include "server/text/grammar/structural_tag.h"
#include "server/text/tasks/classifier_config.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

// The order of a schema's properties matters.
using json = OrderedJson;

constexpr int64_t kMaxManifestBytes = 16 << 20;

// Polling, because no notification covers both a swapped symlink and a network file system.
constexpr absl::Duration kPollInterval = absl::Milliseconds(250);
constexpr absl::Duration kLeastRetryDelay = absl::Milliseconds(500);
constexpr absl::Duration kMostRetryDelay = absl::Minutes(1);

absl::Status ReadSchema(const json& value, ManifestEntry& entry) {
  if (!value.is_object()) return Invalid("must be an object, not ", Excerpt(value));
  entry.json_schema = DumpOrderedJson(value);
  if (entry.json_schema.size() > kMaxConstraintBytes) {
    return Invalid("is over the limit of ", kMaxConstraintBytes, " bytes");
  }
  return EnforceableSchema(value).status();
}

absl::Status ReadField(const std::string& key, const json& value, ManifestEntry& entry) {
  if (key == "json_schema") return ReadSchema(value, entry);
  if (key == "pin") {
    if (!value.is_boolean()) return Invalid("must be true or false, not ", Excerpt(value));
    entry.pin = value.get<bool>();
    return absl::OkStatus();
  }
  if (key != "path" && key != "hub_id" && key != "expert_layout" && key != "revision" &&
      key != "digest") {
    return Invalid(
        "unknown; the fields are path, hub_id, pin, expert_layout, revision, digest, "
        "json_schema, labels, problem_type and pad_token_id");
  }
  if (!value.is_string()) return Invalid("must be a string, not ", Excerpt(value));
  const auto& text = value.get_ref<const std::string&>();
  if (text.find('\0') != std::string::npos) return Invalid("holds a NUL character");
  if (key == "path") entry.settings.path = text;
  if (key == "hub_id") entry.settings.hub_id = text;
  if (key == "revision") entry.settings.revision = text;
  if (key == "digest") {
    if (text.size() != 64 || text.find_first_not_of("0123456789abcdef") != text.npos) {
      return Invalid("must be the 64 hex digits that `loraplex check` prints, not ",
                     Excerpt(value));
    }
    entry.settings.digest = text;
  }
  if (key == "expert_layout") {
    ASSIGN_OR_RETURN(entry.settings.expert_layout, ParseExpertLayout(text));
  }
  return absl::OkStatus();
}

// The fields get one order, so that the file's own changes no digest.
absl::Status ReadClassifierFields(const json& fields, ManifestEntry& entry) {
  json given = json::object();
  for (const std::string_view name : kClassifierFields) {
    if (fields.contains(name)) given[std::string(name)] = Member(fields, name);
  }
  if (given.empty()) return absl::OkStatus();
  entry.settings.overrides = DumpOrderedJson(given);
  ClassifierConfig trial;
  return OverrideClassifierConfig(entry.settings.overrides, trial);
}

absl::StatusOr<ManifestEntry> ReadEntry(const std::string& id, const json& fields, bool allow_hub) {
  if (!fields.is_object()) return Invalid("must be an object, not ", Excerpt(fields));
  ManifestEntry entry;
  for (const auto& [key, value] : fields.items()) {
    if (std::ranges::count(kClassifierFields, std::string_view(key)) > 0) continue;
    RETURN_IF_ERROR(WithContext(ReadField(key, value, entry), Excerpt(key)));
  }
  RETURN_IF_ERROR(ReadClassifierFields(fields, entry));
  AdapterSettings& settings = entry.settings;
  if (settings.hub_id.empty()) {
    if (settings.path.empty()) settings.path = id;
  } else if (!settings.path.empty()) {
    return Invalid("give path or hub_id, not both");
  } else if (!allow_hub) {
    return Invalid("hub_id needs --allow_hub_adapters");
  }
  return entry;
}

}  // namespace

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& path, bool allow_hub) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(path, kMaxManifestBytes));
  absl::StatusOr<json> parsed = ParseOrderedJson(text);
  if (parsed.ok() && !parsed->is_object()) parsed = Invalid("not a JSON object");
  RETURN_IF_ERROR(WithContext(parsed.status(), path.filename().string()));
  const json& document = *parsed;
  if (const json& version = Member(document, "version"); version != 1) {
    return Invalid("\"version\" must be 1, not ", Excerpt(version));
  }
  const json& adapters = Member(document, "adapters");
  if (!adapters.is_object()) return Invalid("\"adapters\" must be an object of ids");
  for (const auto& [key, value] : document.items()) {
    if (key != "version" && key != "adapters") return Invalid("unknown field ", Excerpt(key));
  }
  Manifest manifest;
  for (const auto& [id, fields] : adapters.items()) {
    RETURN_IF_ERROR(WithContext(CheckAdapterId(id), "an id"));
    absl::StatusOr<ManifestEntry> entry = ReadEntry(id, fields, allow_hub);
    RETURN_IF_ERROR(WithContext(entry.status(), DescribeAdapter(id)));
    manifest[id] = *std::move(entry);
  }
  return manifest;
}

ManifestWatcher::ManifestWatcher(std::filesystem::path path, bool allow_hub, Manifest manifest,
                                 AdapterRegistry& registry, DefaultSchemas& schemas,
                                 std::atomic<int>& errors)
    : path_(std::move(path)),
      allow_hub_(allow_hub),
      registry_(registry),
      schemas_(schemas),
      errors_(errors),
      wanted_(std::move(manifest)) {
  ApplyChanges({}, /*at_start=*/true);
  poller_.emplace(kPollInterval, [this](const std::stop_token& stop) { Poll(stop); });
}

void ManifestWatcher::Poll(const std::stop_token& stop) {
  Reread();
  if (absl::Now() >= apply_at_) ApplyChanges(stop, /*at_start=*/false);
}

void ManifestWatcher::Reread() {
  const FileStamp stamp = StampOf(path_);
  if (stamp == stamp_) return;
  absl::StatusOr<Manifest> manifest = ReadManifest(path_, allow_hub_);
  // Any other error, such as a lack of descriptors, may pass while the file stays as it is.
  if (manifest.ok() || absl::IsInvalidArgument(manifest.status())) stamp_ = stamp;
  const bool is_news = std::exchange(file_status_, manifest.status()) != manifest.status();
  errors_ = failures_ + !file_status_.ok();
  if (manifest.ok() && *manifest != wanted_) {
    wanted_ = *std::move(manifest);
    retry_delay_ = absl::ZeroDuration();
    apply_at_ = absl::InfinitePast();
  } else if (!manifest.ok() && is_news) {
    spdlog::error("--adapter_manifest: {}; the last good one stays in force",
                  file_status_.message());
  }
}

void ManifestWatcher::ApplyChanges(const std::stop_token& stop, bool at_start) {
  // First, because they make room for pins.
  std::erase_if(applied_, [this](const auto& named) {
    if (wanted_.contains(named.first)) return false;
    registry_.Forget(named.first);
    schemas_.Set(named.first, "");
    return true;
  });
  failures_ = 0;
  for (const bool pinned : {false, true}) {
    for (const auto& [id, entry] : wanted_) {
      if (entry.pin != pinned) continue;
      if (stop.stop_requested()) return;
      if (const absl::Status status = Apply(id, entry, at_start); !status.ok()) {
        spdlog::error("--adapter_manifest: {}", status.message());
        ++failures_;
      }
    }
  }
  errors_ = failures_ + !file_status_.ok();
  retry_delay_ = std::clamp(2 * retry_delay_, kLeastRetryDelay, kMostRetryDelay);
  apply_at_ = failures_ > 0 ? absl::Now() + retry_delay_ : absl::InfiniteFuture();
  spdlog::info("--adapter_manifest: {} of {} adapters applied", wanted_.size() - failures_,
               wanted_.size());
}

absl::Status ManifestWatcher::Apply(const std::string& id, const ManifestEntry& entry,
                                    bool at_start) {
  if (at_start) {
    applied_[id] = {};
    schemas_.Set(id, entry.json_schema);
    RETURN_IF_ERROR(registry_.Declare(id, entry.settings));
  } else if (!applied_.contains(id) || applied_[id].settings != entry.settings) {
    RETURN_IF_ERROR(registry_.Change(id, entry.settings));
  }
  applied_[id].settings = entry.settings;
  schemas_.Set(id, entry.json_schema);
  if (entry.pin == applied_[id].pin) return absl::OkStatus();
  const absl::Status status = registry_.Pin(id, entry.pin).status();
  // One that an RPC has unloaded is not pinned either.
  if (entry.pin) RETURN_IF_ERROR(status);
  applied_[id].pin = entry.pin;
  return absl::OkStatus();
}

}  // namespace loraplex
