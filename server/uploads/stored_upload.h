#ifndef LORAPLEX_SERVER_UPLOADS_STORED_UPLOAD_H_
#define LORAPLEX_SERVER_UPLOADS_STORED_UPLOAD_H_

#include <cstdint>
#include <memory>
#include <string>

#include "common/new_folder.h"
#include "engine/adapters/adapter_names.h"
#include "engine/executor.h"

namespace loraplex {

// A StoredUpload is one uploaded version of an adapter. Its files never change once it has been
// checked, and they stay on the disk for as long as any copy of `folder` exists.
struct StoredUpload {
  // Returns the settings by which the registry reads this version, and keeps its files.
  AdapterSettings settings() const {
    return {.path = folder->path(), .expert_layout = expert_layout, .upload = folder};
  }

  std::string id;
  // This names the tenant that made the upload, whose `upload_bytes` it counts against.
  std::string tenant;
  ExpertLayout expert_layout = ExpertLayout::kFromConfig;
  // This is the size of the files that were kept.
  int64_t bytes = 0;
  std::string digest;
  int32_t rank = 0;
  AdapterTask task = AdapterTask::kGenerate;
  std::shared_ptr<NewFolder> folder;
};

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_UPLOADS_STORED_UPLOAD_H_
