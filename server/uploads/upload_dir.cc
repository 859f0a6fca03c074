#include "server/uploads/upload_dir.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <map>
#include <random>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/adapter_files.h"
#include "common/json_file.h"
#include "common/status_macros.h"
#include "engine/adapters/adapter_names.h"

namespace loraplex {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormat = 1;
constexpr char kFormatFile[] = "format.json";
constexpr char kLockFile[] = "lock";
constexpr char kVersions[] = "versions";
constexpr char kCurrent[] = "current";
// These are in the order of ExpertLayout.
constexpr const char* kLayoutNames[] = {"auto", "rank_major", "grouped_by_expert"};
// These are in the order of AdapterTask.
constexpr const char* kTaskNames[] = {"generate", "classify", "classify_tokens", "embed"};

// Lock() takes this byte of the lock file, and each of the others stands for a version.
constexpr int64_t kChangeByte = 0;
constexpr int64_t kLastByte = int64_t{1} << 62;
constexpr std::chrono::seconds kLockPatience(10);
constexpr std::chrono::milliseconds kLockPause(2);

std::string NameOfByte(int64_t byte) { return absl::StrCat(absl::Hex(byte, absl::kZeroPad16)); }

// Returns kChangeByte for a name that is not a version's.
int64_t ByteOfName(const std::string& name) {
  int64_t byte = 0;
  const bool is_name = absl::SimpleHexAtoi(name, &byte) && byte > kChangeByte &&
                       byte <= kLastByte && NameOfByte(byte) == name;
  return is_name ? byte : kChangeByte;
}

struct flock LockOn(int64_t byte, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

// These locks belong to the descriptor and not to the process, so they also work between threads.
bool TryLock(const Descriptor& file, int64_t byte, short type) {
  struct flock lock = LockOn(byte, type);
  return fcntl(file.number(), F_OFD_SETLK, &lock) == 0;
}

absl::Status Outcome(int result) { return result == 0 ? absl::OkStatus() : DiskError(errno); }

absl::Status Sync(const fs::path& path) {
  ASSIGN_OR_RETURN(const Descriptor file, Descriptor::Open(path, O_RDONLY));
  return file.Sync();
}

absl::StatusOr<std::set<std::string>> NamesIn(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename();
    if (ByteOfName(name) != kChangeByte) names.insert(std::move(name));
  }
  if (error) return DiskError(error.value());
  return names;
}

// Returns NOT_FOUND for a folder that has not been set up.
absl::Status CheckFormat(const fs::path& folder) {
  ASSIGN_OR_RETURN(json format, ReadJsonObject(folder / kFormatFile));
  if (format["version"] == kFormat) return absl::OkStatus();
  return Invalid(kFormatFile, ": \"version\" must be ", kFormat, ", not ",
                 Excerpt(format["version"]));
}

absl::StatusOr<StoredUpload> ParseRecord(json record) {
  for (const char* field : {"id", "tenant", "expert_layout", "digest"}) {
    if (!record[field].is_string()) return Invalid(field, ": must be a string");
  }
  for (const char* field : {"bytes", "rank"}) {
    if (!record[field].is_number_unsigned()) return Invalid(field, ": must be a whole number");
  }
  StoredUpload upload{.id = record["id"].get<std::string>(),
                      .tenant = record["tenant"].get<std::string>(),
                      .bytes = record["bytes"].get<int64_t>(),
                      .digest = record["digest"].get<std::string>(),
                      .rank = record["rank"].get<int32_t>()};
  RETURN_IF_ERROR(CheckAdapterId(upload.id));
  ASSIGN_OR_RETURN(upload.expert_layout,
                   ParseExpertLayout(record["expert_layout"].get<std::string>()));
  // The task only informs listings until the first read, so a record need not have one.
  for (size_t i = 0; i < std::size(kTaskNames); ++i) {
    if (record["task"] == kTaskNames[i]) upload.task = static_cast<AdapterTask>(i);
  }
  return upload;
}

class HeldFolder final : public NewFolder {
 public:
  HeldFolder(fs::path path, std::shared_ptr<const Descriptor> holds)
      : path_(std::move(path)), holds_(std::move(holds)) {}
  ~HeldFolder() override { TryLock(*holds_, ByteOfName(path_.filename()), F_UNLCK); }

  const fs::path& path() const override { return path_; }

  absl::Status Append(std::string_view name, std::string_view bytes) override {
    const fs::path path = path_ / name;
    if (!open_files_.contains(path)) {
      ASSIGN_OR_RETURN(Descriptor file, Descriptor::Create(path));
      open_files_.emplace(path, std::move(file));
    }
    return open_files_.at(path).Write(bytes);
  }

  // Only the descriptor that wrote a file is sure to hear of a write that failed later.
  absl::Status SyncAndClose() {
    std::set<fs::path> folders = {path_.parent_path()};
    for (const auto& [path, file] : open_files_) {
      RETURN_IF_ERROR(file.Sync());
      folders.insert(path.parent_path());
    }
    open_files_.clear();
    for (const fs::path& folder : folders) RETURN_IF_ERROR(Sync(folder));
    return absl::OkStatus();
  }

 private:
  const fs::path path_;
  const std::shared_ptr<const Descriptor> holds_;
  std::map<fs::path, Descriptor> open_files_;
};

}  // namespace

UploadDir::UploadDir(fs::path path, Descriptor holds)
    : path_(std::move(path)), holds_(std::make_shared<const Descriptor>(std::move(holds))) {}

absl::StatusOr<UploadDir> UploadDir::Open(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  const fs::path root = error ? path : fs::absolute(path, error);
  if (error) return DiskError(error.value());
  // Nothing is written to a folder of another format.
  if (const absl::Status format = CheckFormat(root); !absl::IsNotFound(format)) {
    RETURN_IF_ERROR(format);
  }
  ASSIGN_OR_RETURN(Descriptor holds, Descriptor::Open(root / kLockFile, O_RDWR | O_CREAT));
  UploadDir dir(root, std::move(holds));
  RETURN_IF_ERROR(dir.SetUp());
  return dir;
}

absl::Status UploadDir::SetUp() const {
  ASSIGN_OR_RETURN(const Descriptor lock, Lock());
  if (absl::Status format = CheckFormat(path_); !absl::IsNotFound(format)) return format;
  for (const fs::path& folder : {path_ / kVersions, path_ / kCurrent}) {
    if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) return DiskError(errno);
  }
  const fs::path draft = path_ / absl::StrCat(kFormatFile, ".new");
  ASSIGN_OR_RETURN(const Descriptor file, Descriptor::Open(draft, O_WRONLY | O_CREAT | O_TRUNC));
  RETURN_IF_ERROR(file.Write(absl::StrCat("{\"version\": ", kFormat, "}\n")));
  RETURN_IF_ERROR(file.Sync());
  RETURN_IF_ERROR(Outcome(std::rename(draft.c_str(), (path_ / kFormatFile).c_str())));
  // The server may have no right to open a folder above, but then it has made nothing in it either.
  for (fs::path folder = path_; folder.has_relative_path(); folder = folder.parent_path()) {
    Sync(folder / "..").IgnoreError();
  }
  return Sync(path_);
}

absl::StatusOr<std::shared_ptr<NewFolder>> UploadDir::Hold(const std::string& name) const {
  if (!TryLock(*holds_, ByteOfName(name), F_RDLCK)) return DiskError(errno);
  return std::make_shared<HeldFolder>(path_ / kVersions / name, holds_);
}

absl::StatusOr<std::shared_ptr<NewFolder>> UploadDir::AddVersion() const {
  std::random_device random;
  const int64_t byte = std::uniform_int_distribution<int64_t>(kChangeByte + 1, kLastByte)(random);
  // The hold comes first, so that no sweep ever sees the folder without it.
  ASSIGN_OR_RETURN(std::shared_ptr<NewFolder> folder, Hold(NameOfByte(byte)));
  RETURN_IF_ERROR(Outcome(mkdir(folder->path().c_str(), 0777)));
  return folder;
}

absl::Status UploadDir::Seal(const StoredUpload& upload) const {
  const json record = {{"id", upload.id},
                       {"tenant", upload.tenant},
                       {"expert_layout", kLayoutNames[static_cast<int>(upload.expert_layout)]},
                       {"bytes", upload.bytes},
                       {"digest", upload.digest},
                       {"rank", upload.rank},
                       {"task", kTaskNames[static_cast<int>(upload.task)]}};
  auto& folder = static_cast<HeldFolder&>(*upload.folder);
  const std::string text = record.dump(2, ' ', false, json::error_handler_t::replace);
  RETURN_IF_ERROR(folder.Append(kUploadRecordFile, text + "\n"));
  return folder.SyncAndClose();
}

absl::StatusOr<std::set<std::string>> UploadDir::CurrentNames() const {
  return NamesIn(path_ / kCurrent);
}

absl::StatusOr<Descriptor> UploadDir::Lock() const {
  ASSIGN_OR_RETURN(Descriptor file, Descriptor::Open(path_ / kLockFile, O_RDWR));
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (!TryLock(file, kChangeByte, F_WRLCK)) {
    if (errno != EAGAIN && errno != EACCES) return WithContext(DiskError(errno), "cannot lock");
    if (std::chrono::steady_clock::now() > deadline) {
      return absl::UnavailableError("another replica keeps the folder locked");
    }
    std::this_thread::sleep_for(kLockPause);
  }
  return file;
}

absl::StatusOr<StoredUpload> UploadDir::Adopt(const std::string& name) const {
  absl::StatusOr<json> record = ReadJsonObject(path_ / kVersions / name / kUploadRecordFile);
  // Any other failure may pass. To ignore the version then could give its id a second current one.
  if (const absl::Status& read = record.status();
      !read.ok() && !absl::IsNotFound(read) && !absl::IsInvalidArgument(read)) {
    return absl::UnavailableError(absl::StrCat("the version ", name, ": ", read.message()));
  }
  absl::StatusOr<StoredUpload> upload = record.status().ok()
                                            ? ParseRecord(*std::move(record))
                                            : absl::StatusOr<StoredUpload>(record.status());
  if (!upload.ok()) return absl::DataLossError(upload.status().message());
  ASSIGN_OR_RETURN(upload->folder, Hold(name));
  return upload;
}

absl::Status UploadDir::Switch(const StoredUpload* previous, const StoredUpload* next) const {
  const auto mark = [this](const StoredUpload* upload) {
    return path_ / kCurrent / NameOf(*upload);
  };
  if (previous == nullptr) return Descriptor::Create(mark(next)).status();
  if (next == nullptr) return Outcome(unlink(mark(previous).c_str()));
  return Outcome(std::rename(mark(previous).c_str(), mark(next).c_str()));
}

absl::Status UploadDir::SyncCurrent(const StoredUpload* next) const {
  absl::Status synced = next != nullptr ? Sync(path_ / kCurrent / NameOf(*next)) : absl::OkStatus();
  synced.Update(Sync(path_ / kCurrent));
  return synced.ok() ? synced : absl::UnavailableError(synced.message());
}

absl::StatusOr<std::set<std::string>> UploadDir::UnusedNames() const {
  ASSIGN_OR_RETURN(std::set<std::string> names, NamesIn(path_ / kVersions));
  ASSIGN_OR_RETURN(const std::set<std::string> current, CurrentNames());
  // Another descriptor than `holds_` sees this process's holds too.
  ASSIGN_OR_RETURN(const Descriptor probe, Descriptor::Open(path_ / kLockFile, O_RDWR));
  std::erase_if(names, [&](const std::string& name) {
    if (current.contains(name)) return true;
    struct flock lock = LockOn(ByteOfName(name), F_WRLCK);
    return fcntl(probe.number(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  });
  return names;
}

absl::Status UploadDir::Sweep() const {
  // This first look spares the lock when there is nothing to do.
  ASSIGN_OR_RETURN(std::set<std::string> unused, UnusedNames());
  if (unused.empty()) return absl::OkStatus();
  {
    ASSIGN_OR_RETURN(const Descriptor lock, Lock());
    ASSIGN_OR_RETURN(unused, UnusedNames());
  }
  // Whoever replaced one of them may have died before the switch was on the disk.
  RETURN_IF_ERROR(SyncCurrent(nullptr));
  for (const std::string& name : unused) {
    // Another replica may be removing it too, and the next sweep takes whatever is left.
    std::error_code ignored;
    fs::remove_all(path_ / kVersions / name, ignored);
  }
  return absl::OkStatus();
}

}  // namespace loraplex
