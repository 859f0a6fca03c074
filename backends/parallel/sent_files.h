// A worker reads an adapter from the same path as the leader, unless it is an upload. The leader
// then sends the files ahead of the load, and the worker keeps them until it has read them.

#ifndef LORAPLEX_BACKENDS_PARALLEL_SENT_FILES_H_
#define LORAPLEX_BACKENDS_PARALLEL_SENT_FILES_H_

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "backends/parallel/control.pb.h"
#include "backends/parallel/worker_links.h"
#include "common/new_folder.h"
#include "engine/step.h"

namespace loraplex {

// Sends `node` the files that an executor reads, if `folder` is an upload's. The pieces are small,
// so that steps pass between them. After an error the node keeps nothing.
absl::Status SendFilesOfUpload(WorkerLinks& links, int node, AdapterHandle handle,
                               const std::filesystem::path& folder);

// ReceivedFiles are a worker's folders of the adapters that it has yet to load. Thread-safe, but
// the calls for one handle must not overlap.
class ReceivedFiles {
 public:
  ReceivedFiles() { RemoveAbandonedScratchFolders(); }

  // Blocks to write the piece. Returns UNAVAILABLE if it cannot.
  absl::Status Add(const control::FilePiece& piece);

  // Hands over the handle's folder, or null if no piece has come for it.
  std::unique_ptr<NewFolder> Take(AdapterHandle handle);

 private:
  std::mutex mutex_;
  std::map<AdapterHandle, std::unique_ptr<NewFolder>> folders_;
};

}  // namespace loraplex

#endif  // LORAPLEX_BACKENDS_PARALLEL_SENT_FILES_H_
