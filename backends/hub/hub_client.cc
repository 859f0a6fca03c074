#include "backends/hub/hub_client.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "curl/curl.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

constexpr int kMaxRetries = 5;
constexpr absl::Duration kLongestBackoff = absl::Seconds(8);

absl::Status HttpError(int64_t code, std::string_view hub_code, bool has_token) {
  const std::string_view advice =
      has_token ? "check that your token has access to it" : "set HF_TOKEN or run `hf auth login`";
  if (hub_code == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat("the model is gated; accept its terms on its hub page and ", advice));
  }
  // The hub answers alike for a repository that is private and one that does not exist.
  if (hub_code == "RepoNotFound" || (code == 401 && !has_token)) {
    return absl::NotFoundError(
        absl::StrCat("the hub has no such model; if it is private, ", advice));
  }
  if (hub_code == "RevisionNotFound") return absl::NotFoundError("the hub has no such revision");
  if (code == 404) return absl::NotFoundError("not on the hub");
  const std::string answer = absl::StrCat("the hub answered HTTP ", code);
  if (code == 401 || code == 403) {
    return absl::PermissionDeniedError(
        absl::StrCat(answer, "; check the model's name, and ", advice));
  }
  const bool may_pass = code == 408 || code == 429 || code >= 500;
  return may_pass ? absl::UnavailableError(answer) : absl::UnknownError(answer);
}

}  // namespace

bool IsPlainName(std::string_view name) {
  return !name.empty() && name.size() <= 200 && name[0] != '.' &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
         });
}

bool IsRevision(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '/');
  const auto is_bad_part = [](std::string_view part) {
    return part.empty() || part.starts_with('.') || part.ends_with(".lock");
  };
  return text.size() <= 200 && text != "@" && !text.ends_with('.') &&
         !absl::StrContains(text, "..") && !absl::StrContains(text, "@{") &&
         text.find_first_of(" ~^:?*[\\") == text.npos &&
         std::ranges::none_of(text, absl::ascii_iscntrl) &&
         std::ranges::none_of(parts, is_bad_part);
}

// One request with its redirects. With no writer it is a HEAD request.
struct HubClient::Exchange {
  std::optional<Writer> writer;
  int64_t offset = 0;

  int64_t code = 0;
  int64_t received = 0;
  std::map<std::string, std::string> headers;
  // Whether the hub found the file, and the response comes from where it is stored.
  bool from_storage = false;
  // Set when a callback ends the transfer.
  std::optional<absl::Status> outcome;

  // The hub describes a file in the redirect to its storage, whose own headers count for less.
  const std::string& Header(const std::string& from_hub, const std::string& standard) {
    return headers[headers.contains(from_hub) ? from_hub : standard];
  }

  // How long the server asks to be left alone. The hub's own header reads `"api";r=0;t=55`.
  std::optional<absl::Duration> RequestedWait() {
    const std::string limit = absl::StrReplaceAll(headers["ratelimit"], {{" ", ""}});
    const std::pair<std::string_view, std::string_view> spent = absl::StrSplit(limit, ";r=0;t=");
    const std::string& retry_after = headers["retry-after"];
    if (uint32_t seconds = 0; (code == 429 && absl::SimpleAtoi(spent.second, &seconds)) ||
                              absl::SimpleAtoi(retry_after, &seconds)) {
      return absl::Seconds(seconds);
    }
    absl::Time date;
    if (!absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", retry_after, &date, nullptr)) {
      return std::nullopt;
    }
    return std::max(date - absl::Now(), absl::ZeroDuration());
  }

  void StartResponse(std::string_view status_line) {
    from_storage = headers.contains("x-repo-commit");
    if (!absl::SimpleAtoi(status_line.substr(status_line.find(' ') + 1, 3), &code)) code = 0;
    std::erase_if(headers, [](const auto& header) {
      return header.first != "x-repo-commit" && header.first != "x-linked-etag";
    });
  }

  static size_t OnHeader(char* data, size_t, size_t size, void* self) {
    Exchange& exchange = *static_cast<Exchange*>(self);
    const std::string_view line = absl::StripAsciiWhitespace({data, size});
    if (line.starts_with("HTTP/")) {
      exchange.StartResponse(line);
    } else if (!line.empty()) {
      const std::pair<std::string_view, std::string_view> header =
          absl::StrSplit(line, absl::MaxSplits(':', 1));
      exchange.headers.emplace(absl::AsciiStrToLower(header.first),
                               absl::StripAsciiWhitespace(header.second));
    } else if (!exchange.writer && exchange.code / 100 == 3 &&
               exchange.headers.contains("x-linked-size")) {
      exchange.outcome = absl::OkStatus();
    }
    return exchange.outcome ? CURL_WRITEFUNC_ERROR : size;
  }

  static size_t OnBody(char* data, size_t, size_t size, void* self) {
    Exchange& exchange = *static_cast<Exchange*>(self);
    if (exchange.code != 200 && exchange.code != 206) return CURL_WRITEFUNC_ERROR;
    const int64_t offset = exchange.received + (exchange.code == 206 ? exchange.offset : 0);
    exchange.received += size;
    if (absl::Status status = (*exchange.writer)(offset, {data, size}); !status.ok()) {
      exchange.outcome = std::move(status);
    }
    return exchange.outcome ? CURL_WRITEFUNC_ERROR : size;
  }
};

HubClient::HubClient(const HubSettings& settings, std::string_view repository,
                     absl::Duration patience)
    : settings_(settings), repository_(repository), patience_(patience), curl_(curl_easy_init()) {}

HubClient::~HubClient() { curl_easy_cleanup(curl_); }

absl::StatusOr<RemoteFile> HubClient::Describe(std::string_view revision, std::string_view file) {
  Exchange exchange;
  const absl::Status status = Perform(revision, file, exchange);
  if (absl::IsNotFound(status) && exchange.from_storage) {
    return absl::UnavailableError(
        absl::StrCat("the hub has the file, but its storage answered HTTP ", exchange.code));
  }
  RETURN_IF_ERROR(status);
  std::string_view etag = absl::StripPrefix(exchange.Header("x-linked-etag", "etag"), "W/");
  etag = absl::StripSuffix(absl::StripPrefix(etag, "\""), "\"");
  RemoteFile remote = {.commit = exchange.headers["x-repo-commit"], .etag = std::string(etag)};
  for (const auto& [header, value] :
       {std::pair("X-Repo-Commit", remote.commit), {"ETag", remote.etag}}) {
    if (IsPlainName(value)) continue;
    return absl::UnknownError(absl::StrCat("the hub sent the unusable ", header, " \"",
                                           Printable(value), "\"; check HF_ENDPOINT"));
  }
  int64_t size = 0;
  if (absl::SimpleAtoi(exchange.Header("x-linked-size", "content-length"), &size) && size >= 0) {
    remote.size = size;
  }
  return remote;
}

absl::Status HubClient::Read(std::string_view commit, std::string_view file, int64_t offset,
                             Writer writer) {
  Exchange exchange = {.writer = writer, .offset = offset};
  return Perform(commit, file, exchange);
}

absl::Status HubClient::Perform(std::string_view revision, std::string_view file,
                                Exchange& exchange) {
  absl::Duration waited;
  for (int retries = 0;; ++retries) {
    absl::Status status = PerformOnce(revision, file, exchange);
    last_code_ = exchange.code;
    // The hub names the commit in which it missed a file. A mirror may send no error code.
    const std::string error = exchange.headers["x-error-code"];
    const bool names_commit = exchange.headers.contains("x-repo-commit");
    revision_is_unknown_ =
        error.empty() ? exchange.code == 404 && !names_commit : error == "RevisionNotFound";
    file_is_absent_ = error == "EntryNotFound" && names_commit && !exchange.from_storage;
    if (!absl::IsUnavailable(status) || exchange.code < 400 || retries == kMaxRetries)
      return status;
    const absl::Duration wait =
        exchange.RequestedWait().value_or(std::min(absl::Seconds(1 << retries), kLongestBackoff));
    waited += wait;
    if (waited > patience_) return status;
    spdlog::warn("{}: {}; trying again in {}", file, status.message(), absl::FormatDuration(wait));
    absl::SleepFor(wait);
    exchange.code = 0;
    exchange.headers.clear();
  }
}

absl::Status HubClient::PerformOnce(std::string_view revision, std::string_view file,
                                    Exchange& exchange) {
  if (curl_ == nullptr) return absl::UnknownError("libcurl did not start");
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(curl_, std::string(revision).c_str(), /*length=*/0), curl_free);
  if (escaped == nullptr) return absl::UnknownError("libcurl has no memory");
  curl_easy_reset(curl_);
  CURLcode result = CURLE_OK;
  const auto set = [&](CURLoption option, auto value) {
    if (result == CURLE_OK) result = curl_easy_setopt(curl_, option, value);
  };
  std::array<char, CURL_ERROR_SIZE> error{};
  set(CURLOPT_ERRORBUFFER, error.data());
  set(CURLOPT_URL,
      absl::StrCat(settings_.endpoint, "/", repository_, "/resolve/", escaped.get(), "/", file)
          .c_str());
  set(CURLOPT_USERAGENT, "loraplex");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_PROTOCOLS_STR, settings_.endpoint.starts_with("https:") ? "https" : "http,https");
  if (!settings_.token.empty()) {
    // libcurl keeps this from every origin but the first.
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  if (!settings_.ca_file.empty()) set(CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty()) set(CURLOPT_CAPATH, settings_.ca_folder.c_str());
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_HEADERFUNCTION, &Exchange::OnHeader);
  set(CURLOPT_HEADERDATA, &exchange);
  if (exchange.writer) {
    set(CURLOPT_WRITEFUNCTION, &Exchange::OnBody);
    set(CURLOPT_WRITEDATA, &exchange);
    set(CURLOPT_CONNECTTIMEOUT, settings_.download_timeout_seconds);
    set(CURLOPT_LOW_SPEED_TIME, settings_.download_timeout_seconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (exchange.offset > 0) set(CURLOPT_RANGE, absl::StrCat(exchange.offset, "-").c_str());
  } else {
    set(CURLOPT_NOBODY, 1L);
    set(CURLOPT_TIMEOUT, settings_.metadata_timeout_seconds);
  }
  if (result == CURLE_OK) result = curl_easy_perform(curl_);
  curl_easy_setopt(curl_, CURLOPT_ERRORBUFFER, nullptr);

  if (exchange.outcome) return *exchange.outcome;
  if (exchange.code >= 400 || (result == CURLE_OK && exchange.code / 100 != 2)) {
    return HttpError(exchange.code, exchange.headers["x-error-code"], !settings_.token.empty());
  }
  if (result == CURLE_OK) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("cannot reach the hub: ",
                   Printable(error[0] != 0 ? error.data() : curl_easy_strerror(result))));
}

}  // namespace loraplex
