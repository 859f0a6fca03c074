version: v2
modules:
  - path: proto
lint:
  ignore: [proto/grpc] # Its names are the standard's.
  use:
    - STANDARD
  except:
    # The services are named Inference and Adapters, and two methods share GenerateRequest.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - SERVICE_SUFFIX
