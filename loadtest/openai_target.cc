#include "loadtest/openai_target.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <limits>
#include <list>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/packaged_authorities.h"
#include "common/printable.h"
#include "common/status_macros.h"
#include "curl/curl.h"

namespace loraplex {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr size_t kMaxKeptBytes = size_t{16} << 20;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// The address that the endpoints' names follow. A user name and password stay only if `in_full`.
absl::StatusOr<std::string> BaseUrl(const std::string& text, bool in_full) {
  const Owned<CURLU> url(curl_url(), curl_url_cleanup);
  const auto part = [&url](CURLUPart which) {
    char* value = nullptr;
    curl_url_get(url.get(), which, &value, 0);
    const Owned<void> owned(value, curl_free);
    return std::string(value ? value : "");
  };
  if (curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK ||
      (part(CURLUPART_SCHEME) != "http" && part(CURLUPART_SCHEME) != "https") ||
      !part(CURLUPART_QUERY).empty() || !part(CURLUPART_FRAGMENT).empty()) {
    return Invalid("--url must be like http://HOST:PORT or https://HOST/PATH/v1, with no query");
  }
  const std::string given = part(CURLUPART_PATH);
  std::string_view path = given;
  for (std::string_view end : {"/", "/completions", "/chat"}) absl::ConsumeSuffix(&path, end);
  curl_url_set(url.get(), CURLUPART_PATH, path.empty() ? "/v1" : std::string(path).c_str(), 0);
  if (!in_full) {
    curl_url_set(url.get(), CURLUPART_USER, nullptr, 0);
    curl_url_set(url.get(), CURLUPART_PASSWORD, nullptr, 0);
  }
  return part(CURLUPART_URL);
}

// libcurl says which sockets to watch, and epoll which are ready, so that a token costs the same
// however many streams are open.
class OpenAiTarget final : public LoadTarget {
 public:
  OpenAiTarget(OpenAiOptions options, std::string shown_url)
      : options_(std::move(options)), shown_url_(std::move(shown_url)) {}

  ~OpenAiTarget() override {
    for (Call& call : calls_) curl_multi_remove_handle(multi_, call.easy.get());
    calls_.clear();
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
    close(epoll_);
  }

  absl::Status Start() {
    if (epoll_ < 0 || multi_ == nullptr) return absl::ErrnoToStatus(errno, "starting libcurl");
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, &OnSocket);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, &OnTimer);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
    headers_ = curl_slist_append(headers_, "Content-Type: application/json");
    // Or else a long prompt would wait for a round trip.
    headers_ = curl_slist_append(headers_, "Expect:");
    if (!options_.allow_speculation) headers_ = curl_slist_append(headers_, "X-Speculate: off");
    // Once, where libcurl without CURLOPT_NOSIGNAL would do it around every read.
    std::signal(SIGPIPE, SIG_IGN);
    if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
      files.rlim_cur = files.rlim_max;
      setrlimit(RLIMIT_NOFILE, &files);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ServerFacts> Describe() override {
    if (facts_) return *facts_;
    std::string list;
    Open({}, "/models", "", /*api_key=*/"", &list);
    const Outcome outcome = std::move(Wait(kNever).front());
    // A server need not list its models, if the user names one.
    if (outcome.error_kind != "HTTP 404" || options_.body.model.empty()) {
      RETURN_IF_ERROR(outcome.error);
    }
    absl::StatusOr<ServerFacts> facts = FactsFromModelList(list, options_.body.model);
    RETURN_IF_ERROR(WithContext(facts.status(), shown_url_ + "/models"));
    facts->address = shown_url_;
    options_.body.model = facts->model;
    facts_ = *facts;
    return facts;
  }

  void Send(int64_t id, const Request& request) override {
    const absl::StatusOr<Body> body = RequestBody(options_.body, request);
    if (!body.ok()) return Fail({.id = id}, "not sent", body.status().message());
    Open({.id = id, .may_be_short = !body->ignores_eos},
         request.messages.empty() ? "/completions" : "/chat/completions", body->json,
         request.api_key, nullptr);
  }

  std::vector<Outcome> Wait(double until) override {
    std::array<epoll_event, 256> events;
    int running = 0;
    while (ended_.empty()) {
      // epoll_wait counts whole milliseconds, which is too coarse for sending on time.
      const double seconds = std::clamp(std::min(until, timer_) - Now(), 0.0, 0.999);
      const timespec timeout{.tv_nsec = static_cast<long>(1e9 * seconds)};
      pollfd any{.fd = epoll_, .events = POLLIN};
      const int ready = ppoll(&any, 1, &timeout, nullptr) > 0
                            ? epoll_wait(epoll_, events.data(), events.size(), 0)
                            : 0;
      // Tokens that are ready together get one time, whatever it takes to read them.
      arrival_ = Now();
      for (int i = 0; i < ready; ++i) {
        const uint32_t flags = events[i].events;
        curl_multi_socket_action(multi_, events[i].data.fd,
                                 (flags & (EPOLLIN | EPOLLHUP) ? CURL_CSELECT_IN : 0) |
                                     (flags & EPOLLOUT ? CURL_CSELECT_OUT : 0) |
                                     (flags & EPOLLERR ? CURL_CSELECT_ERR : 0),
                                 &running);
      }
      if (Now() >= timer_) {
        timer_ = kNever;
        curl_multi_socket_action(multi_, CURL_SOCKET_TIMEOUT, 0, &running);
      }
      while (const CURLMsg* message = curl_multi_info_read(multi_, &running)) {
        char* call = nullptr;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &call);
        Close(*reinterpret_cast<Call*>(call), message->data.result);
      }
      if (Now() >= until) break;
    }
    return std::exchange(ended_, {});
  }

 private:
  struct Call {
    std::list<Call>::iterator place;
    const OpenAiTarget* target = nullptr;
    Outcome outcome;
    std::string api_key;
    StreamReader reader;
    absl::Status stream_error;
    std::string error_body;
    // Takes the answer, if it is no stream.
    std::string* whole = nullptr;
    std::array<char, CURL_ERROR_SIZE> curl_error{};
    Owned<CURL> easy{curl_easy_init(), curl_easy_cleanup};

    long status() const {
      long code = 0;
      curl_easy_getinfo(easy.get(), CURLINFO_RESPONSE_CODE, &code);
      return code;
    }

    // Some servers quote the key in an error, and errors go into reports.
    std::string WithoutKey(std::string_view text) const {
      return api_key.empty() ? std::string(text) : absl::StrReplaceAll(text, {{api_key, "(key)"}});
    }
  };

  static int OnSocket(CURL*, curl_socket_t socket, int what, void* self, void*) {
    const int epoll = static_cast<OpenAiTarget*>(self)->epoll_;
    epoll_event event{.events = (what & CURL_POLL_IN ? uint32_t{EPOLLIN} : 0) |
                                (what & CURL_POLL_OUT ? uint32_t{EPOLLOUT} : 0),
                      .data = {.fd = socket}};
    if (what == CURL_POLL_REMOVE) {
      epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
    } else if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0) {
      epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    }
    return 0;
  }

  static int OnTimer(CURLM*, long milliseconds, void* self) {
    auto& target = *static_cast<OpenAiTarget*>(self);
    target.timer_ = milliseconds < 0 ? kNever : target.Now() + milliseconds / 1000.0;
    return 0;
  }

  static size_t OnBody(char* bytes, size_t, size_t size, void* data) {
    Call& call = *static_cast<Call*>(data);
    std::string* kept = call.status() == 200 ? call.whole : &call.error_body;
    if (kept == nullptr) {
      call.stream_error = call.reader.Read({bytes, size}, call.target->arrival_);
    } else if (kept->append(bytes, size).size() > kMaxKeptBytes) {
      call.stream_error = Invalid("the answer is over 16 MiB");
    }
    return call.stream_error.ok() ? size : CURL_WRITEFUNC_ERROR;
  }

  void Open(Outcome outcome, std::string_view endpoint, const std::string& body,
            const std::string& api_key, std::string* whole) {
    Call& call = calls_.emplace_front();
    call.place = calls_.begin();
    call.target = this;
    call.outcome = std::move(outcome);
    call.whole = whole;
    CURLcode result = call.easy ? CURLE_OK : CURLE_FAILED_INIT;
    const auto set = [&](CURLoption option, auto value) {
      if (result == CURLE_OK) result = curl_easy_setopt(call.easy.get(), option, value);
    };
    const auto set_text = [&](CURLoption option, const std::string& value) {
      if (!value.empty()) set(option, value.c_str());
    };
    const auto set_pem = [&](CURLoption option, std::string& pem) {
      curl_blob blob{.data = pem.data(), .len = pem.size(), .flags = CURL_BLOB_NOCOPY};
      if (!pem.empty()) set(option, &blob);
    };
    const double seconds = std::max(options_.timeout_seconds, whole ? kMinDescribeSeconds : 0);
    set_text(CURLOPT_URL, absl::StrCat(options_.url, endpoint));
    set_text(CURLOPT_COPYPOSTFIELDS, body);
    ClientCredentials& credentials = options_.credentials;
    call.api_key = api_key.empty() ? credentials.api_key : api_key;
    set_text(CURLOPT_XOAUTH2_BEARER, call.api_key);
    if (!call.api_key.empty()) set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    if (credentials.ca_certificates.empty()) set_text(CURLOPT_CAINFO, authorities_);
    set_pem(CURLOPT_CAINFO_BLOB, credentials.ca_certificates);
    set_pem(CURLOPT_SSLCERT_BLOB, credentials.certificate);
    set_pem(CURLOPT_SSLKEY_BLOB, credentials.private_key);
    set(CURLOPT_PROXY, "");
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_HTTPHEADER, headers_);
    set(CURLOPT_USERAGENT, "loraplex");
    set(CURLOPT_TIMEOUT_MS, static_cast<long>(std::ceil(1000 * seconds)));
    set(CURLOPT_ERRORBUFFER, call.curl_error.data());
    set(CURLOPT_WRITEFUNCTION, &OnBody);
    set(CURLOPT_WRITEDATA, &call);
    set(CURLOPT_PRIVATE, &call);
    set(CURLOPT_NOSIGNAL, 1L);
    if (result == CURLE_OK && curl_multi_add_handle(multi_, call.easy.get()) != CURLM_OK) {
      result = CURLE_FAILED_INIT;
    }
    if (result != CURLE_OK) Close(call, result);
  }

  void Close(Call& call, CURLcode result) {
    const long status = call.status();
    if (result == CURLE_OK && status == 200 && !call.whole) {
      call.stream_error = call.reader.Finish(arrival_, call.outcome);
    }
    if (status > 200) {
      call.outcome.refused = status == 429;
      Fail(std::move(call.outcome), absl::StrCat("HTTP ", status),
           ErrorMessage(call.WithoutKey(call.error_body)));
    } else if (!call.stream_error.ok()) {
      Fail(std::move(call.outcome),
           absl::IsInvalidArgument(call.stream_error) ? "bad stream" : "error in stream",
           call.WithoutKey(call.stream_error.message()));
    } else if (result != CURLE_OK) {
      Fail(std::move(call.outcome), result == CURLE_OPERATION_TIMEDOUT ? "timeout" : "connection",
           Printable(call.curl_error[0] ? call.curl_error.data() : curl_easy_strerror(result)));
    } else {
      call.outcome.ended = Now();
      ended_.push_back(std::move(call.outcome));
    }
    curl_multi_remove_handle(multi_, call.easy.get());
    calls_.erase(call.place);
  }

  void Fail(Outcome outcome, std::string kind, std::string_view message) {
    outcome.ended = Now();
    outcome.error = absl::UnknownError(absl::StrCat(shown_url_, ": ", kind, ": ", message));
    outcome.error_kind = std::move(kind);
    ended_.push_back(std::move(outcome));
  }

  OpenAiOptions options_;
  const std::string shown_url_;
  const std::string authorities_ = PackagedAuthorities();
  std::optional<ServerFacts> facts_;
  const int epoll_ = epoll_create1(EPOLL_CLOEXEC);
  CURLM* const multi_ = curl_multi_init();
  curl_slist* headers_ = nullptr;
  // When libcurl wants to be called.
  double timer_ = kNever;
  // Of what is being read.
  double arrival_ = 0;
  std::list<Call> calls_;
  std::vector<Outcome> ended_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LoadTarget>> NewOpenAiTarget(OpenAiOptions options) {
  RETURN_IF_ERROR(CheckBodyOptions(options.body));
  ASSIGN_OR_RETURN(std::string shown_url, BaseUrl(options.url, /*in_full=*/false));
  ASSIGN_OR_RETURN(options.url, BaseUrl(options.url, /*in_full=*/true));
  if (options.credentials.tls && !options.url.starts_with("https:")) {
    return Invalid("the TLS flags need a --url that starts with https://");
  }
  if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
    return absl::UnknownError("libcurl did not start");
  }
  auto target = std::make_unique<OpenAiTarget>(std::move(options), std::move(shown_url));
  RETURN_IF_ERROR(target->Start());
  return target;
}

}  // namespace loraplex
