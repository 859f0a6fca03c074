#include "server/grpc/grpc_call.h"

#include "grpcpp/impl/proto_utils.h"
#include "server/requests/support/memory_costs.h"

namespace loraplex {

absl::Status ParseRequest(const GatedCall& call, const grpc::ByteBuffer& wire,
                          google::protobuf::Message& request) {
  // gRPC would keep the bytes until the call ends, and does not read them again.
  grpc::ByteBuffer pieces;
  pieces.Swap(const_cast<grpc::ByteBuffer*>(&wire));
  RETURN_IF_ERROR(call.Check());
  return call.memory().While(2 * pieces.Length(), [&]() -> absl::Status {
    grpc::Slice whole;
    if (!pieces.DumpToSingleSlice(&whole).ok()) return Invalid("the request cannot be read");
    const std::string_view bytes(reinterpret_cast<const char*>(whole.begin()), whole.size());
    RETURN_IF_ERROR(
        call.memory().Add(kRequestCopies * ParsedMessageBytes(bytes, *request.GetDescriptor())));
    if (request.ParseFromString(bytes)) return absl::OkStatus();
    return Invalid("the request is not a valid ", request.GetTypeName());
  });
}

absl::Status Serialize(const google::protobuf::Message& message, grpc::ByteBuffer& wire) {
  wire.Clear();
  bool owned = false;
  const grpc::Status status =
      grpc::SerializationTraits<google::protobuf::Message>::Serialize(message, &wire, &owned);
  return status.ok() ? absl::OkStatus() : absl::InternalError(status.error_message());
}

}  // namespace loraplex
