#include "backends/hub/download.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/read_only_file.h"
#include "common/sha256.h"
#include "common/status_macros.h"
#include "spdlog/spdlog.h"

namespace loraplex {
namespace {

constexpr int64_t kMegabyte = 1'000'000;
// A download gives up after this many tries in a row that get it no further.
constexpr int kMaxFruitlessTries = 3;

// Shows nothing for a small file.
class Progress {
 public:
  Progress(std::string_view file, int64_t total, bool draw_bar)
      : file_(file), total_(total), draw_bar_(draw_bar) {}

  void Show(int64_t done) {
    if (total_ < kMegabyte) return;
    const int percent = static_cast<int>(100.0 * done / total_);
    const int64_t step = draw_bar_ ? done / kMegabyte + percent : percent / 25;
    if (std::exchange(step_, step) == step) return;
    const std::string amount =
        absl::StrFormat("%d%% (%d of %d MB)", percent, done / kMegabyte, total_ / kMegabyte);
    if (draw_bar_) {
      absl::FPrintF(stderr, "\r%s [%-20s] %s\x1B[K", file_, std::string(percent / 5, '#'), amount);
      line_is_open_ = true;
    } else {
      spdlog::info("downloading {}: {}", file_, amount);
    }
  }

  void EndLine() {
    if (std::exchange(line_is_open_, false)) std::fputc('\n', stderr);
  }

 private:
  std::string_view file_;
  int64_t total_;
  bool draw_bar_;
  int64_t step_ = -1;
  bool line_is_open_ = false;
};

bool HasSha256(const RemoteFile& remote) {
  return remote.etag.size() == 2 * sizeof(Sha256Digest) &&
         remote.etag.find_first_not_of("0123456789abcdef") == std::string::npos;
}

absl::StatusOr<std::string> DigestOfFile(const ReadOnlyFile& file) {
  Sha256Stream digest;
  std::string buffer(kMegabyte, '\0');
  for (int64_t offset = 0; offset < file.size(); offset += kMegabyte) {
    const int64_t size = std::min(kMegabyte, file.size() - offset);
    RETURN_IF_ERROR(file.Read(offset, size, buffer.data()));
    digest.Add(std::string_view(buffer).substr(0, size));
  }
  return digest.FinishHex();
}

absl::Status Verify(const std::filesystem::path& path, const RemoteFile& remote) {
  ASSIGN_OR_RETURN(const ReadOnlyFile file, ReadOnlyFile::Open(path));
  if (remote.size && file.size() != *remote.size) {
    return absl::DataLossError(
        absl::StrCat("got ", file.size(), " bytes where the hub announced ", *remote.size));
  }
  if (!HasSha256(remote)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string digest, DigestOfFile(file));
  if (digest == remote.etag) return absl::OkStatus();
  return absl::DataLossError("the download's SHA-256 is not the one that the hub announced");
}

// Completes the file at `descriptor`, whose first `size` bytes are there.
absl::Status Transfer(HubClient& client, std::string_view file, const RemoteFile& remote,
                      int descriptor, int64_t size, Progress& progress) {
  const auto write = [&](int64_t offset, std::string_view bytes) {
    if (remote.size && offset + std::ssize(bytes) > *remote.size) {
      return absl::DataLossError("got more bytes than the hub announced");
    }
    for (size = offset; !bytes.empty();) {
      const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), size);
      if (count < 0) return absl::ErrnoToStatus(errno, "writing to the cache");
      bytes.remove_prefix(count);
      size += count;
    }
    progress.Show(size);
    return absl::OkStatus();
  };
  int64_t furthest = size;
  for (int fruitless = 0; size != remote.size;) {
    absl::Status status = client.Read(remote.commit, file, size, write);
    progress.EndLine();
    fruitless = size > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, size);
    // The client has already tried again after an HTTP error.
    const bool was_cut = absl::IsUnavailable(status) && client.last_code() < 400;
    if (!was_cut || fruitless == kMaxFruitlessTries) return status;
    spdlog::warn("{}: {}; trying again", file, status.message());
    absl::SleepFor(fruitless * absl::Seconds(1));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Download(HubClient& client, std::string_view file, const RemoteFile& remote,
                      const std::filesystem::path& blob, bool draw_bar) {
  const std::string partial = blob.string() + ".incomplete";
  // Bytes from an earlier run are used only if the digest can vouch for them.
  const int descriptor = open(
      partial.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (HasSha256(remote) ? 0 : O_TRUNC), 0666);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, partial);
  const absl::Cleanup closer = [&] { close(descriptor); };

  Progress progress(file, remote.size.value_or(0), draw_bar);
  const auto complete_from = [&](int64_t size) {
    if (ftruncate(descriptor, size) != 0) return absl::ErrnoToStatus(errno, partial);
    RETURN_IF_ERROR(Transfer(client, file, remote, descriptor, size, progress));
    return Verify(partial, remote);
  };
  const int64_t kept = std::min<int64_t>(lseek(descriptor, 0, SEEK_END), remote.size.value_or(0));
  absl::Status status = complete_from(kept);
  if (absl::IsDataLoss(status) && kept > 0) status = complete_from(0);
  if (absl::IsDataLoss(status)) unlink(partial.c_str());
  RETURN_IF_ERROR(status);
  if (fsync(descriptor) != 0 || std::rename(partial.c_str(), blob.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, partial);
  }
  return absl::OkStatus();
}

}  // namespace loraplex
