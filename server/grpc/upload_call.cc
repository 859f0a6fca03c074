#include "server/grpc/upload_call.h"

#include <memory>
#include <string_view>
#include <utility>

#include "common/status_macros.h"
#include "server/ops/front_limits.h"
#include "server/requests/support/memory_costs.h"

namespace loraplex {
namespace {

// Only one thing happens at a time: a read, a task that takes its message, or the commit.
class UploadCall final : public GrpcCall<grpc::ServerReadReactor<grpc::ByteBuffer>> {
 public:
  UploadCall(const GrpcFront& front, UploadOperations& uploads,
             grpc::CallbackServerContext& context, grpc::ByteBuffer& response)
      : GrpcCall(front, {"UploadAdapter", Method::Kind::kUpload}, context),
        stalls_(front.unread),
        uploads_(uploads),
        server_context_(context),
        response_wire_(response) {}

  void Start() {
    if (const absl::Status refusal = call().Check(); !refusal.ok()) return WriteStatus(refusal);
    ReadNext();
  }

  void OnReadDone(bool has_message) override {
    uploads_.Post(call(), [this, has_message] { Advance(has_message ? Take() : Unfinished()); });
  }

 private:
  void ReadNext() {
    if (bytes_since_watch_ >= kLeastUploadProgress) {
      bytes_since_watch_ = 0;
      stalls_.WatchUpload(server_context_.c_call());
    }
    StartRead(&wire_);
  }

  absl::Status Unfinished() const {
    if (server_context_.IsCancelled()) return absl::CancelledError("the call was cancelled");
    return Invalid("last: the stream has ended without it, so files may be missing");
  }

  absl::Status Take() {
    // The bytes exist as gRPC's pieces, joined, and parsed.
    absl::Status status = call().memory().While(2 * wire_.Length(), [&]() -> absl::Status {
      grpc::Slice whole;
      if (!wire_.DumpToSingleSlice(&whole).ok()) return Invalid("the request cannot be read");
      const std::string_view bytes(reinterpret_cast<const char*>(whole.begin()), whole.size());
      return call().memory().While(
          ParsedMessageBytes(bytes, *v1::UploadAdapterRequest::descriptor()),
          [&]() -> absl::Status {
            v1::UploadAdapterRequest request;
            if (request.ParseFromString(bytes)) return Apply(request);
            return Invalid("the request is not a valid ", request.GetTypeName());
          });
    });
    wire_.Clear();
    return status;
  }

  absl::Status Apply(const v1::UploadAdapterRequest& request) {
    if (request.has_header() == (upload_ != nullptr)) {
      return Invalid("header: must be in the first message, and in no other");
    }
    if (request.has_header()) {
      ASSIGN_OR_RETURN(upload_, uploads_.Begin(call(), request.header()));
    }
    if (!request.file_name().empty()) RETURN_IF_ERROR(upload_->BeginFile(request.file_name()));
    if (!request.data().empty()) RETURN_IF_ERROR(upload_->Write(request.data()));
    bytes_since_watch_ += request.data().size();
    is_whole_ = request.last();
    return absl::OkStatus();
  }

  void Advance(const absl::Status& status) {
    if (status.ok() && !is_whole_) return ReadNext();
    StopWatching();
    if (!status.ok()) {
      upload_.reset();
      return WriteStatus(status);
    }
    uploads_.Commit(std::move(upload_), response_, [this](const absl::Status& committed) {
      const absl::Status outcome =
          committed.ok() ? Serialize(response_, response_wire_) : committed;
      WriteStatus(outcome, response_wire_.Length());
    });
  }

  UnreadCalls& stalls_;
  UploadOperations& uploads_;
  grpc::CallbackServerContext& server_context_;
  grpc::ByteBuffer& response_wire_;
  grpc::ByteBuffer wire_;
  std::unique_ptr<Upload> upload_;
  // The first read starts the watch.
  size_t bytes_since_watch_ = kLeastUploadProgress;
  bool is_whole_ = false;
  v1::UploadAdapterResponse response_;
};

}  // namespace

grpc::ServerReadReactor<grpc::ByteBuffer>* StartUploadCall(const GrpcFront& front,
                                                           UploadOperations& uploads,
                                                           grpc::CallbackServerContext& context,
                                                           grpc::ByteBuffer& response) {
  auto* reactor = new UploadCall(front, uploads, context, response);
  reactor->Start();
  return reactor;
}

}  // namespace loraplex
