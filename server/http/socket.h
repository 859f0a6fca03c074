#ifndef LORAPLEX_SERVER_HTTP_SOCKET_H_
#define LORAPLEX_SERVER_HTTP_SOCKET_H_

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <string>

struct ssl_ctx_st;
struct ssl_st;

namespace loraplex {

// An accepted TCP connection, with or without TLS, on which every wait has a deadline. So a client
// that sends a byte now and then cannot keep it. Not thread-safe.
class Socket {
 public:
  using Clock = std::chrono::steady_clock;

  // Owns `descriptor`. Every wait fails once `stop_descriptor` is readable.
  Socket(int descriptor, int stop_descriptor);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int descriptor() const { return descriptor_; }

  // Does the server's part of the handshake.
  bool StartTls(ssl_ctx_st& context, Clock::time_point deadline);

  // Whether there is something to read before the deadline and the end of the input.
  bool AwaitInput(Clock::time_point deadline);

  // These return how many bytes they moved, at least one, or else -1.
  ssize_t Read(char* data, size_t size, Clock::time_point deadline);
  ssize_t Write(const char* data, size_t size, Clock::time_point deadline);

  // Whether the client has closed its side. Does not wait.
  bool PeerLeft() const;

  // Ends the output, and drops the input until the client has closed too. A socket that is closed
  // with input unread is reset, and its client may then never see the last answer.
  void Linger(Clock::time_point deadline);

 private:
  bool Wait(short events, Clock::time_point deadline) const;

  // Repeats a read, a write or a handshake until it gives a positive result, and returns that or
  // -1.
  template <typename Attempt>
  ssize_t Repeat(short events, Clock::time_point deadline, const Attempt& attempt);

  const int descriptor_;
  const int stop_descriptor_;
  ssl_st* tls_ = nullptr;
  bool failed_ = false;
  std::string input_;
  size_t consumed_ = 0;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_SOCKET_H_
