#include "server/http/socket.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace loraplex {
namespace {

constexpr int kChunkBytes = 16 << 10;

}  // namespace

Socket::Socket(int descriptor, int stop_descriptor)
    : descriptor_(descriptor), stop_descriptor_(stop_descriptor) {
  fcntl(descriptor_, F_SETFL, O_NONBLOCK);
}

Socket::~Socket() {
  SSL_free(tls_);
  close(descriptor_);
}

bool Socket::Wait(short events, Clock::time_point deadline) const {
  pollfd watched[] = {{descriptor_, events}, {stop_descriptor_, POLLIN}};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (left.count() <= 0) return false;
    const int ready = poll(watched, 2, static_cast<int>(left.count()));
    if (ready >= 0 || errno != EINTR) return ready > 0 && watched[1].revents == 0;
  }
}

template <typename Attempt>
ssize_t Socket::Repeat(short events, Clock::time_point deadline, const Attempt& attempt) {
  while (true) {
    if (tls_ != nullptr) ERR_clear_error();
    const ssize_t result = attempt();
    if (result > 0) return result;
    bool blocked = result < 0 && (errno == EAGAIN || errno == EINTR);
    if (tls_ != nullptr) {
      const int error = SSL_get_error(tls_, static_cast<int>(result));
      blocked = error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
      events = error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
    }
    failed_ = failed_ || !blocked;
    if (!blocked || !Wait(events, deadline)) return -1;
  }
}

bool Socket::StartTls(SSL_CTX& context, Clock::time_point deadline) {
  tls_ = SSL_new(&context);
  return tls_ != nullptr && SSL_set_fd(tls_, descriptor_) == 1 &&
         Repeat(POLLIN, deadline, [this] { return SSL_accept(tls_); }) > 0;
}

bool Socket::AwaitInput(Clock::time_point deadline) {
  if (consumed_ < input_.size()) return true;
  if (Clock::now() >= deadline) return false;
  char chunk[kChunkBytes];
  const ssize_t size = Repeat(POLLIN, deadline, [&]() -> ssize_t {
    return tls_ != nullptr ? SSL_read(tls_, chunk, kChunkBytes)
                           : recv(descriptor_, chunk, kChunkBytes, 0);
  });
  if (size < 0) return false;
  input_.assign(chunk, size);
  consumed_ = 0;
  return true;
}

ssize_t Socket::Read(char* data, size_t size, Clock::time_point deadline) {
  if (!AwaitInput(deadline)) return -1;
  const size_t count = input_.copy(data, size, consumed_);
  consumed_ += count;
  return static_cast<ssize_t>(count);
}

ssize_t Socket::Write(const char* data, size_t size, Clock::time_point deadline) {
  const int bytes = static_cast<int>(std::min<size_t>(size, 1 << 20));
  const ssize_t count = Repeat(POLLOUT, deadline, [&]() -> ssize_t {
    return tls_ != nullptr ? SSL_write(tls_, data, bytes)
                           : send(descriptor_, data, bytes, MSG_NOSIGNAL);
  });
  failed_ = failed_ || count < 0;
  return count;
}

bool Socket::PeerLeft() const {
  pollfd watched = {descriptor_, POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

void Socket::Linger(Clock::time_point deadline) {
  if (tls_ != nullptr && !failed_ && SSL_is_init_finished(tls_)) SSL_shutdown(tls_);
  shutdown(descriptor_, SHUT_WR);
  char chunk[kChunkBytes];
  while (Wait(POLLIN, deadline) && recv(descriptor_, chunk, kChunkBytes, 0) > 0) continue;
}

}  // namespace loraplex
