#ifndef LORAPLEX_SERVER_HTTP_SOCKET_H_
#define LORAPLEX_SERVER_HTTP_SOCKET_H_

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <string>

struct ssl_ctx_st;
struct ssl_st;

namespace loraplex {

// An accepted TCP connection, with or without TLS. Every wait has a deadline, so a client cannot
// hold the connection by sending a byte now and then. Not thread-safe.
class Socket {
 public:
  using Clock = std::chrono::steady_clock;

  // The socket takes ownership of `descriptor`. Every wait fails once `stop_descriptor` is
  // readable.
  Socket(int descriptor, int stop_descriptor);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int descriptor() const { return descriptor_; }

  // Does the server's part of the handshake.
  bool StartTls(ssl_ctx_st& context, Clock::time_point deadline);

  // Waits for something to read. Returns false if the deadline or the end of the input comes first.
  bool AwaitInput(Clock::time_point deadline);

  // These return the number of bytes that they moved, which is at least one, or -1 on failure.
  ssize_t Read(char* data, size_t size, Clock::time_point deadline);
  ssize_t Write(const char* data, size_t size, Clock::time_point deadline);

  // Returns whether the client has closed its side. It does not wait.
  bool PeerLeft() const;

  // Ends the output, and discards input until the client has closed too. Without this, closing a
  // socket that has unread input resets it, and the client may never see the last answer.
  void Linger(Clock::time_point deadline);

 private:
  bool Wait(short events, Clock::time_point deadline) const;

  // Repeats a read, a write or a handshake until it gives a positive result. Returns that result,
  // or -1 on failure.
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
