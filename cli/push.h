#ifndef LORAPLEX_CLI_PUSH_H_
#define LORAPLEX_CLI_PUSH_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "loadtest/connection.h"
#include "loraplex/v1/adapters.pb.h"

namespace loraplex {

// Uploads those files of `folder` that can affect an adapter's answers, and returns the adapter as
// the server has it now. If stderr is a terminal, it shows a progress bar meanwhile.
absl::StatusOr<v1::Adapter> PushFolder(const Connection& connection, const v1::UploadHeader& header,
                                       const std::filesystem::path& folder);

}  // namespace loraplex

#endif  // LORAPLEX_CLI_PUSH_H_
