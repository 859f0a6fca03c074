// Translates PUT and DELETE of /v1/adapters/ID into the calls of UploadOperations.

#ifndef LORAPLEX_SERVER_HTTP_UPLOAD_ROUTES_H_
#define LORAPLEX_SERVER_HTTP_UPLOAD_ROUTES_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/http/http_server.h"
#include "server/requests/gated_call.h"
#include "server/uploads/upload_operations.h"

namespace loraplex {

// The rest of such a path is an adapter's id.
inline constexpr std::string_view kOneAdapter = "/v1/adapters/";

// Returns the method of a request for such a path, or null if it is neither a PUT nor a DELETE.
const Method* UploadMethodOf(const HttpRequest& request);

// Answers a request that has such a method, and whose call was admitted. `created` goes into the
// adapter's card.
absl::StatusOr<HttpResponse> AnswerUploadMethod(UploadOperations& uploads, HttpRequest& request,
                                                GatedCall& call, int64_t created);

// Returns the HTTP status of an error of these routes.
int HttpStatusOfUpload(const absl::Status& error);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_HTTP_UPLOAD_ROUTES_H_
