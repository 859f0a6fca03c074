#include "server/manifest.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/time/clock.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "engine/worker_pool.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

using nlohmann::json;

// Polling, because no notification covers both a swapped symlink and a network file system.
constexpr std::chrono::milliseconds kPollInterval(250);
constexpr absl::Duration kLeastRetryDelay = absl::Milliseconds(500);
constexpr absl::Duration kMostRetryDelay = absl::Minutes(1);

absl::Status ReadField(const std::string& key, const json& value, ManifestEntry& entry) {
  if (key == "pin") {
    if (!value.is_boolean()) return Invalid("must be true or false, not ", Excerpt(value));
    entry.pin = value.get<bool>();
    return absl::OkStatus();
  }
  if (key != "path" && key != "hub_id" && key != "expert_layout" && key != "revision") {
    return Invalid("unknown; the fields are path, hub_id, pin, expert_layout and revision");
  }
  if (!value.is_string()) return Invalid("must be a string, not ", Excerpt(value));
  const auto& text = value.get_ref<const std::string&>();
  if (text.find('\0') != std::string::npos) return Invalid("holds a NUL character");
  if (key == "path") entry.settings.path = text;
  if (key == "hub_id") entry.settings.hub_id = text;
  if (key == "revision") entry.revision = text;
  if (key == "expert_layout") {
    ASSIGN_OR_RETURN(entry.settings.expert_layout, ParseExpertLayout(text));
  }
  return absl::OkStatus();
}

absl::StatusOr<ManifestEntry> ReadEntry(const std::string& id, const json& fields, bool allow_hub) {
  if (!fields.is_object()) return Invalid("must be an object, not ", Excerpt(fields));
  ManifestEntry entry;
  for (const auto& [key, value] : fields.items()) {
    RETURN_IF_ERROR(WithContext(ReadField(key, value, entry), Excerpt(key)));
  }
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
  ASSIGN_OR_RETURN(json document, ReadJsonObject(path));
  if (document["version"] != 1) {
    return Invalid("\"version\" must be 1, not ", Excerpt(document["version"]));
  }
  const json& adapters = document["adapters"];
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
                                 AdapterRegistry& registry)
    : path_(std::move(path)),
      allow_hub_(allow_hub),
      registry_(registry),
      wanted_(std::move(manifest)) {
  ApplyChanges();
  thread_ = std::thread([this] { Watch(); });
}

ManifestWatcher::~ManifestWatcher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void ManifestWatcher::Watch() {
  LowerThreadPriority();
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kPollInterval, [this] { return stopping_; })) {
    lock.unlock();
    if (const FileStamp stamp = StampOf(path_); std::exchange(stamp_, stamp) != stamp) Reread();
    if (absl::Now() >= retry_at_) ApplyChanges();
    lock.lock();
  }
}

bool ManifestWatcher::IsStopping() {
  const std::lock_guard lock(mutex_);
  return stopping_;
}

void ManifestWatcher::Reread() {
  absl::StatusOr<Manifest> manifest = ReadManifest(path_, allow_hub_);
  if (!manifest.ok()) {
    spdlog::error("--adapter_manifest: {}; the last good one stays in force",
                  manifest.status().message());
  } else if (*manifest != wanted_) {
    wanted_ = *std::move(manifest);
    retry_delay_ = absl::ZeroDuration();
    ApplyChanges();
  }
}

void ManifestWatcher::ApplyChanges() {
  // First, because they make room for pins.
  std::erase_if(applied_, [this](const auto& named) {
    if (!wanted_.contains(named.first)) registry_.Forget(named.first);
    return !wanted_.contains(named.first);
  });
  int failures = 0;
  for (const bool pinned : {false, true}) {
    for (const auto& [id, entry] : wanted_) {
      if (entry.pin != pinned) continue;
      if (IsStopping()) return;
      if (const absl::Status status = Apply(id, entry); !status.ok()) {
        spdlog::error("--adapter_manifest: {}", status.message());
        ++failures;
      }
    }
  }
  retry_delay_ = std::clamp(2 * retry_delay_, kLeastRetryDelay, kMostRetryDelay);
  retry_at_ = failures > 0 ? absl::Now() + retry_delay_ : absl::InfiniteFuture();
  spdlog::info("--adapter_manifest: {} of {} adapters applied", wanted_.size() - failures,
               wanted_.size());
}

absl::Status ManifestWatcher::Apply(const std::string& id, const ManifestEntry& entry) {
  const auto found = applied_.find(id);
  const bool was_pinned = found != applied_.end() && found->second.pin;
  if (found == applied_.end() || found->second.settings != entry.settings ||
      found->second.revision != entry.revision) {
    // One that has been serving gives way only to one that loads.
    if (!registry_.Declare(id, entry.settings)) {
      RETURN_IF_ERROR(registry_.Load(id, entry.settings, {.replace = true}).status());
    }
    applied_[id] = {entry.settings, entry.revision, was_pinned};
  }
  if (entry.pin == was_pinned) return absl::OkStatus();
  const absl::Status status = registry_.Pin(id, entry.pin).status();
  // One that an RPC has unloaded is not pinned either.
  if (entry.pin) RETURN_IF_ERROR(status);
  applied_[id].pin = entry.pin;
  return absl::OkStatus();
}

}  // namespace loraplex
