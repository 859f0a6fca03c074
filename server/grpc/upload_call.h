#ifndef LORAPLEX_SERVER_GRPC_UPLOAD_CALL_H_
#define LORAPLEX_SERVER_GRPC_UPLOAD_CALL_H_

#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/server_callback.h"
#include "server/grpc/grpc_call.h"
#include "server/uploads/upload_operations.h"

namespace loraplex {

// Returns the reactor of an UploadAdapter call, for its handler to give to gRPC. The reactor reads
// a message only once the one before is on the disk, so a call has one in memory at a time.
grpc::ServerReadReactor<grpc::ByteBuffer>* StartUploadCall(const GrpcFront& front,
                                                           UploadOperations& uploads,
                                                           grpc::CallbackServerContext& context,
                                                           grpc::ByteBuffer& response);

}  // namespace loraplex

#endif  // LORAPLEX_SERVER_GRPC_UPLOAD_CALL_H_
