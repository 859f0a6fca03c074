#include "cli/push.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "cli/terminal.h"
#include "common/adapter_files.h"
#include "common/read_only_file.h"
#include "common/status_macros.h"
#include "loraplex/v1/adapters.grpc.pb.h"

namespace loraplex {
namespace {

constexpr int64_t kPieceBytes = 256 << 10;

struct File {
  std::string_view name;
  ReadOnlyFile content;
};

// The bar is one line of the terminal, which is cleared at the end.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t total) : total_(std::max<int64_t>(total, 1)) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Draw(""); }

  void Add(int64_t bytes) {
    constexpr int64_t kCells = 24;
    done_ += bytes;
    const int64_t percent = 100 * done_ / total_;
    if (std::exchange(percent_, percent) == percent) return;
    Draw(absl::StrFormat("[%-*s] %3d%% of %.1f MiB%s", static_cast<int>(kCells),
                         std::string(kCells * percent / 100, '#'), percent, total_ / 0x1p20,
                         percent == 100 ? ", checking" : ""));
  }

 private:
  void Draw(const std::string& line) const {
    if (is_shown_) absl::FPrintF(stderr, "\r%s\x1b[K", line);
  }

  const bool is_shown_ = isatty(STDERR_FILENO) != 0;
  const int64_t total_;
  int64_t done_ = 0;
  int64_t percent_ = -1;
};

// All are opened first, so that a trainer that swaps the folder meanwhile mixes no versions.
absl::StatusOr<std::vector<File>> OpenFiles(const std::filesystem::path& folder) {
  std::vector<File> files;
  files.reserve(std::size(kAdapterFiles));
  for (const std::string_view name : kAdapterFiles) {
    absl::StatusOr<ReadOnlyFile> file = ReadOnlyFile::Open(folder / name);
    const bool is_required = name == kAdapterConfigFile || name == kAdapterWeightsFile;
    if (absl::IsNotFound(file.status()) && !is_required) continue;
    RETURN_IF_ERROR(WithContext(file.status(), Quoted(folder.native())));
    files.push_back({name, *std::move(file)});
  }
  return files;
}

// Returns only the errors of reading. If the server stops taking messages, its status says why.
absl::Status Send(const v1::UploadHeader& header, const std::vector<File>& files, ProgressBar& bar,
                  grpc::ClientWriter<v1::UploadAdapterRequest>& stream) {
  v1::UploadAdapterRequest request;
  *request.mutable_header() = header;
  for (const auto& [name, content] : files) {
    request.set_file_name(name);
    int64_t offset = 0;
    do {
      const int64_t bytes = std::min(kPieceBytes, content.size() - offset);
      request.mutable_data()->resize(bytes);
      RETURN_IF_ERROR(content.Read(offset, bytes, request.mutable_data()->data()));
      if (!stream.Write(request)) return absl::OkStatus();
      request.Clear();
      bar.Add(bytes);
      offset += bytes;
    } while (offset < content.size());
  }
  request.set_last(true);
  stream.WriteLast(request, grpc::WriteOptions());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Adapter> PushFolder(const Connection& connection, const v1::UploadHeader& header,
                                       const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<File> files, OpenFiles(folder));
  int64_t total = 0;
  for (const File& file : files) total += file.content.size();
  ProgressBar bar(total);
  grpc::ClientContext context;
  v1::UploadAdapterResponse response;
  v1::Adapters::Stub stub(connection.channel());
  const auto stream = stub.UploadAdapter(&context, &response);
  const absl::Status read = Send(header, files, bar, *stream);
  if (!read.ok()) context.TryCancel();
  const grpc::Status status = stream->Finish();
  RETURN_IF_ERROR(read);
  RETURN_IF_ERROR(connection.Outcome(status));
  return response.adapter();
}

}  // namespace loraplex
