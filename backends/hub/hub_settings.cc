#include "backends/hub/hub_settings.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/packaged_authorities.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using Names = std::initializer_list<const char*>;

// The first of the variables that is set and not empty.
std::string Variable(Names names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::filesystem::path PathVariable(Names names, const std::filesystem::path& fallback) {
  const std::string path = Variable(names, fallback);
  return path.starts_with("~/") ? Variable({"HOME"}) + path.substr(1) : path;
}

bool IsOn(Names names) {
  const std::string value = absl::AsciiStrToUpper(Variable(names));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

absl::StatusOr<int64_t> Timeout(const char* name) {
  constexpr int64_t kDefault = 10;
  constexpr int64_t kDay = 24 * 60 * 60;
  const std::string text = Variable({name}, "0");
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(text, &seconds) || seconds < 0) {
    return Invalid(name, " must be a whole number of seconds, not ", Printable(text));
  }
  // libcurl rejects very long timeouts.
  return seconds == 0 ? kDefault : std::min(seconds, kDay);
}

}  // namespace

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  const std::filesystem::path home =
      PathVariable({"HF_HOME"}, PathVariable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  HubSettings settings = {
      .cache = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .endpoint = Variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
      .ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"},
                          PackagedAuthorities()),
      .ca_folder = Variable({"SSL_CERT_DIR"}),
      .offline = IsOn({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .progress_bars = !IsOn({"HF_HUB_DISABLE_PROGRESS_BARS"}),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.token.empty()) {
    std::ifstream(PathVariable({"HF_TOKEN_PATH"}, home / "token")) >> settings.token;
  }
  std::erase_if(settings.token, absl::ascii_isspace);
  if (IsOn({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) settings.token.clear();
  ASSIGN_OR_RETURN(settings.metadata_timeout_seconds, Timeout("HF_HUB_ETAG_TIMEOUT"));
  ASSIGN_OR_RETURN(settings.download_timeout_seconds, Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
  return settings;
}

}  // namespace loraplex
