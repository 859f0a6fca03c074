import os

import pytest

# gRPC's fork handlers only add noise around subprocess, which execs at once.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

pytest.register_assert_rewrite("support")
