#include "backends/parallel/sent_files.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/adapter_files.h"
#include "common/read_only_file.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

constexpr int64_t kPieceBytes = 256 << 10;

absl::Status SendFile(WorkerLinks& links, int node, AdapterHandle handle,
                      const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const ReadOnlyFile file, ReadOnlyFile::Open(path));
  for (int64_t offset = 0; offset < file.size(); offset += kPieceBytes) {
    control::Command command;
    control::FilePiece& piece = *command.mutable_file_piece();
    piece.set_handle(handle);
    piece.set_name(file.name());
    const int64_t bytes = std::min(kPieceBytes, file.size() - offset);
    piece.mutable_data()->resize(bytes);
    RETURN_IF_ERROR(file.Read(offset, bytes, piece.mutable_data()->data()));
    RETURN_IF_ERROR(links.Call(node, std::move(command)).status());
  }
  return absl::OkStatus();
}

// As RESOURCE_EXHAUSTED, a full disk would pass for a memory budget that is too small.
absl::Status CannotKeep(const absl::Status& cause) {
  return absl::UnavailableError(
      absl::StrCat("cannot keep the adapter's files in $TMPDIR: ", cause.message()));
}

}  // namespace

absl::Status SendFilesOfUpload(WorkerLinks& links, int node, AdapterHandle handle,
                               const std::filesystem::path& folder) {
  if (std::error_code ignored; !exists(folder / kUploadRecordFile, ignored))
    return absl::OkStatus();
  for (const char* name : kRequiredAdapterFiles) {
    absl::Status sent = SendFile(links, node, handle, folder / name);
    if (sent.ok()) continue;
    control::Command discard;
    discard.set_discard_files(handle);
    links.Call(node, std::move(discard)).IgnoreError();
    return sent;
  }
  return absl::OkStatus();
}

absl::Status ReceivedFiles::Add(const control::FilePiece& piece) {
  if (piece.name() != kAdapterConfigFile && piece.name() != kAdapterWeightsFile) {
    return absl::InternalError("the leader sent a file that is no part of an adapter");
  }
  std::unique_ptr<NewFolder> folder = Take(piece.handle());
  if (!folder) {
    absl::StatusOr<std::unique_ptr<NewFolder>> made = MakeScratchFolder();
    if (!made.ok()) return CannotKeep(made.status());
    folder = *std::move(made);
  }
  const absl::Status written = folder->Append(piece.name(), piece.data());
  if (!written.ok()) return CannotKeep(written);
  const std::lock_guard lock(mutex_);
  folders_[piece.handle()] = std::move(folder);
  return absl::OkStatus();
}

std::unique_ptr<NewFolder> ReceivedFiles::Take(AdapterHandle handle) {
  const std::lock_guard lock(mutex_);
  auto entry = folders_.extract(handle);
  return entry ? std::move(entry.mapped()) : nullptr;
}

}  // namespace loraplex
