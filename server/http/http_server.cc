// cpp-httplib accepts connections, and parses and frames their messages. Its own handling of a
// connection has no deadline for a whole request, and no limit that leaves room for probes.

#include "server/http/http_server.h"

#include <sys/eventfd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/status_macros.h"
#include "server/http/socket.h"
#include "server/ops/front_limits.h"
#include "spdlog/spdlog.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include "httplib.h"

namespace loraplex {
namespace {

using Clock = Socket::Clock;
using Adopter = decltype(HttpRequest::adopt_connection);

constexpr int kSpareConnections = 64;
constexpr size_t kMaxHeadBytes = 32 << 10;
// The library keeps whatever comes before or between the parts' contents, however much it is.
constexpr size_t kMaxBytesBetweenParts = 64 << 10;
// For a TLS handshake and the request line and headers.
constexpr std::chrono::seconds kHeadTime(10);
constexpr std::chrono::seconds kSpareHeadTime(2);
constexpr std::chrono::seconds kBodyTime(60);
constexpr std::chrono::seconds kIdleTime(75);
constexpr std::chrono::seconds kLingerTime(2);

absl::Status TooLarge() {
  return absl::OutOfRangeError(
      absl::StrCat("the body is over the limit of ", kMaxRequestBytes, " bytes"));
}

// One request and its response, and the socket as cpp-httplib sees it meanwhile.
class Exchange final : public httplib::Stream {
 public:
  Exchange(Socket& socket, bool over_limit, Clock::time_point deadline, Clock::duration write_time)
      : socket_(socket), write_time_(write_time), deadline_(deadline) {
    request_.over_limit = closing_ = over_limit;
    request_.client_left = [&socket] { return socket.PeerLeft(); };
  }

  // For when the head has been read.
  void Begin(httplib::Request& parsed, const Adopter& adopt) {
    request_.adopt_connection = adopt;
    in_head_ = false;
    deadline_ = Clock::now() + kBodyTime;
    request_.method = parsed.method == "HEAD" ? "GET" : parsed.method;
    // The library would match the path against regular expressions.
    request_.path = std::exchange(parsed.path, "/");
    request_.authorization = RawHeader("authorization:");
    if (const std::string key = RawHeader("x-api-key:");
        request_.authorization.empty() && !key.empty()) {
      request_.authorization = "Bearer " + key;
    }
    request_.request_id = RawHeader("x-request-id:");
    request_.traceparent = RawHeader("traceparent:");
    request_.tracestate = RawHeader("tracestate:");
    request_.speculate = RawHeader("x-speculate:");
    request_.origin = RawHeader("origin:");
    request_.if_match = RawHeader("if-match:");
    request_.if_none_match = RawHeader("if-none-match:");
    request_.requested_headers = RawHeader("access-control-request-headers:");
    request_.content_type = absl::AsciiStrToLower(parsed.get_header_value("Content-Type"));
    length_ = parsed.get_header_value_u64("Content-Length");
    body_unread_ = parsed.has_header("Transfer-Encoding") ||
                   parsed.get_header_value("Content-Length", "0") != "0";
    chunks_allowed_ = parsed.version != "HTTP/1.0";
    closing_ = closing_ || !chunks_allowed_;
    // The library would take forms apart, serve ranges, and read a body that nobody wants.
    has_parts_ = parsed.method == "PUT" && body_unread_ && parsed.is_multipart_form_data();
    if (!has_parts_) parsed.headers.erase("Content-Type");
    parsed.ranges.clear();
    parsed.body_consumed_ = true;
  }

  // `reader` is null unless the request is a POST or a PUT.
  void Answer(const HttpServer::Options& options, const httplib::ContentReader* reader,
              httplib::Response& out) {
    request_.read_body = [this, reader](MemoryCharge& memory) { return ReadBody(memory, reader); };
    request_.read_parts = std::bind_front(&Exchange::ReadParts, this, reader);
    response_ = options.handler(request_);
    out.status = response_.status;
    for (const auto& [name, value] : response_.headers) out.set_header(name, value);
    if (!response_.stream)
      return out.set_content(std::move(response_.body), response_.content_type);
    const auto provider = [this](size_t, httplib::DataSink& sink) {
      // To the library, an empty piece is the end.
      response_.stream([&sink](std::string_view piece) {
        return piece.empty() || sink.write(piece.data(), piece.size());
      });
      sink.done();
      return true;
    };
    if (chunks_allowed_) {
      out.set_chunked_content_provider(response_.content_type, provider);
    } else {
      out.set_content_provider(response_.content_type, provider);
    }
  }

  // For when the response's headers are about to be written.
  void SettleConnection(bool may_keep, httplib::Response& out) {
    closing_ = closing_ || !may_keep || body_unread_ || out.has_header("Connection");
    out.headers.erase("Connection");
    out.headers.erase("Keep-Alive");
    if (closing_) {
      out.set_header("Connection", "close");
    } else {
      out.set_header("Keep-Alive", absl::StrCat("timeout=", kIdleTime.count()));
    }
  }

  bool closing() const { return closing_; }

  ssize_t read(char* data, size_t size) override {
    if (in_head_ && head_.size() >= kMaxHeadBytes) return -1;
    if (bytes_since_content_ > kMaxBytesBetweenParts) return -1;
    const ssize_t count = socket_.Read(data, size, deadline_);
    if (has_parts_ && count > 0) bytes_since_content_ += count;
    if (in_head_ && count > 0) head_.append(data, count);
    return count;
  }
  ssize_t write(const char* data, size_t size) override {
    return socket_.Write(data, size, Clock::now() + write_time_);
  }
  bool is_readable() const override { return false; }
  // read() and write() do the waiting.
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string&, int&) const override {}
  void get_local_ip_and_port(std::string&, int&) const override {}
  socket_t socket() const override { return socket_.descriptor(); }
  time_t duration() const override { return 0; }

 private:
  // The library decodes percent signs in values, which would change a key that has one.
  std::string RawHeader(std::string_view name) const {
    for (const std::string_view line : absl::StrSplit(head_, "\r\n")) {
      if (!absl::StartsWithIgnoreCase(line, name)) continue;
      return std::string(absl::StripAsciiWhitespace(line.substr(name.size())));
    }
    return "";
  }

  absl::StatusOr<std::string> ReadBody(MemoryCharge& memory, const httplib::ContentReader* reader) {
    std::string body;
    if (request_.method != "POST" || reader == nullptr || !body_unread_) return body;
    if (length_ > size_t{kMaxRequestBytes}) return TooLarge();
    const auto append = [&](std::string_view piece) -> absl::Status {
      if (body.size() + piece.size() > size_t{kMaxRequestBytes}) return TooLarge();
      // A string that grows is copied.
      RETURN_IF_ERROR(memory.Add(2 * std::ssize(piece)));
      body += piece;
      return absl::OkStatus();
    };
    absl::Status status;
    body_unread_ = !(*reader)([&](const char* data, size_t size) {
      status = append({data, size});
      return status.ok();
    });
    RETURN_IF_ERROR(status);
    if (!body_unread_) return body;
    if (Clock::now() < deadline_)
      return Invalid("the body is cut short, compressed or badly framed");
    return absl::DeadlineExceededError(
        absl::StrCat("the body did not arrive within ", kBodyTime.count(), " seconds"));
  }

  absl::Status ReadParts(const httplib::ContentReader* reader,
                         const HttpRequest::PartBeginner& begin_part,
                         const HttpRequest::PartWriter& write_part) {
    if (!has_parts_ || reader == nullptr) {
      return Invalid("the body must be multipart/form-data, with each file as a part");
    }
    absl::Status status;
    size_t progress = 0;
    deadline_ = Clock::now() + write_time_;
    body_unread_ = !(*reader)(
        [&](const httplib::FormData& part) {
          status = begin_part(part.name, part.filename);
          return status.ok();
        },
        [&](const char* data, size_t size) {
          status = write_part({data, size});
          bytes_since_content_ = 0;
          progress += size;
          if (progress >= kLeastUploadProgress) {
            progress = 0;
            deadline_ = Clock::now() + write_time_;
          }
          return status.ok();
        });
    if (!status.ok() || !body_unread_) return status;
    if (Clock::now() < deadline_) {
      return Invalid("the body is cut short, compressed or badly framed");
    }
    return absl::DeadlineExceededError("the upload has stalled (--unread_timeout)");
  }

  Socket& socket_;
  const Clock::duration write_time_;
  Clock::time_point deadline_;
  bool in_head_ = true;
  std::string head_;
  size_t length_ = 0;
  // Until the head is known, the next request's start is not.
  bool body_unread_ = true;
  bool has_parts_ = false;
  size_t bytes_since_content_ = 0;
  bool chunks_allowed_ = true;
  bool closing_ = false;
  HttpRequest request_;
  HttpResponse response_;
};

// The library's handlers are shared by all connections, and run on each one's own thread.
thread_local Exchange* current_exchange = nullptr;

// Leaves starting a thread to process_and_close_socket().
class RunAtOnce final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> task) override {
    task();
    return true;
  }
  void shutdown() override {}
};

class Listener final : public HttpServer, private httplib::Server {
 public:
  explicit Listener(HttpServer::Options options) : options_(std::move(options)) {
    new_task_queue = [] { return new RunAtOnce; };
    set_tcp_nodelay(true);
    // The default is SO_REUSEPORT, with which a second server would silently get some requests.
    set_socket_options(
        [](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& out) {
      if (request.method == "POST" || request.method == "PUT") return HandlerResponse::Unhandled;
      current_exchange->Answer(options_, nullptr, out);
      return HandlerResponse::Handled;
    });
    const HandlerWithContentReader answer_with_body = [this](const httplib::Request&,
                                                             httplib::Response& out,
                                                             const httplib::ContentReader& reader) {
      current_exchange->Answer(options_, &reader, out);
    };
    Post("/", answer_with_body);
    Put("/", answer_with_body);
    // Whoever reads a body sets its limit.
    set_payload_max_length(SIZE_MAX);
    set_error_handler([](const httplib::Request&, httplib::Response& out) {
      if (!out.body.empty() || out.status >= 500) return;
      out.set_content(
          "the request's head is malformed, late, or over a limit: 32 KiB in all, "
          "8 KiB a line and 100 headers\n",
          "text/plain");
    });
    set_post_routing_handler([this](const httplib::Request&, httplib::Response& out) {
      current_exchange->SettleConnection(keep_connections_, out);
    });
  }

  ~Listener() override {
    if (acceptor_.joinable()) {
      stop();
      acceptor_.join();
    }
    eventfd_write(stop_descriptor_, 1);
    std::unique_lock lock(mutex_);
    connection_ended_.wait(lock, [this] { return connections_ + spare_connections_ == 0; });
    close(stop_descriptor_);
  }

  absl::Status Listen() {
    Address bound = options_.address;
    if (bound.port == 0) {
      bound.port = bind_to_any_port(bound.host);
    } else if (!bind_to_port(bound.host, bound.port)) {
      bound.port = -1;
    }
    if (bound.port < 0 || stop_descriptor_ < 0) return options_.address.CannotListen();
    address_ = bound.ToString();
    acceptor_ = std::thread([this] {
      if (!listen_after_bind()) spdlog::error("--http_address: cannot accept connections any more");
    });
    wait_until_ready();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }
  void KeepConnections(bool keep) override { keep_connections_ = keep; }

 private:
  bool process_and_close_socket(socket_t descriptor) override {
    auto socket = std::make_unique<Socket>(descriptor, stop_descriptor_);
    const std::lock_guard lock(mutex_);
    const bool over_limit = connections_ >= options_.max_connections;
    if (over_limit && spare_connections_ == kSpareConnections) return false;
    try {
      std::thread([this, over_limit, socket = std::move(socket)]() mutable {
        int* count = over_limit ? &spare_connections_ : &connections_;
        std::shared_ptr<void> kept;
        Converse(*socket, over_limit, [&](std::shared_ptr<void> object) {
          kept = std::move(object);
          const std::lock_guard moving(mutex_);
          --*std::exchange(count, &connections_);
          ++connections_;
        });
        kept.reset();
        socket->Linger(Clock::now() + kLingerTime);
        socket.reset();
        const std::lock_guard ending(mutex_);
        --*count;
        connection_ended_.notify_all();
      }).detach();
    } catch (const std::system_error&) {
      return false;  // The process is at its limit of threads.
    }
    ++(over_limit ? spare_connections_ : connections_);
    return true;
  }

  void Converse(Socket& socket, bool over_limit, const Adopter& adopt) {
    Clock::time_point deadline = Clock::now() + (over_limit ? kSpareHeadTime : kHeadTime);
    if (const auto tls = options_.tls(); tls && !socket.StartTls(*tls, deadline)) return;
    while (true) {
      {
        Exchange exchange(socket, over_limit, deadline, options_.write_time);
        current_exchange = &exchange;
        bool closed = false;
        const bool answered =
            process_request(exchange, "", 0, "", 0, /*close_connection=*/false, closed,
                            [&](httplib::Request& parsed) { exchange.Begin(parsed, adopt); });
        current_exchange = nullptr;
        if (!answered || closed || exchange.closing()) return;
      }
      if (!socket.AwaitInput(Clock::now() + kIdleTime)) return;
      deadline = Clock::now() + kHeadTime;
    }
  }

  const HttpServer::Options options_;
  std::string address_;
  const int stop_descriptor_ = eventfd(0, EFD_CLOEXEC);
  std::atomic<bool> keep_connections_ = false;
  std::mutex mutex_;
  std::condition_variable connection_ended_;
  int connections_ = 0;
  int spare_connections_ = 0;
  std::thread acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Options options) {
  auto listener = std::make_unique<Listener>(std::move(options));
  RETURN_IF_ERROR(listener->Listen());
  return std::unique_ptr<HttpServer>(std::move(listener));
}

}  // namespace loraplex
