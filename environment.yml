# Everything that ./run needs. Bazel, gRPC and LibTorch share one Abseil, so they move together.
name: loraplex
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - bazel=7.7.1
  - gxx_linux-64=14
  - pkg-config
  - libtorch=2.10.0=cpu_mkl*
  - libgrpc=1.78
  - libprotobuf=6.33.5
  - libabseil=20260107
  - spdlog=1.17
  - libhwy=1.4
  - nlohmann_json=3.12
  - libcurl=8
  - openssl=3
  - pcre2=10
  - libutf8proc=2
  # Tests and their oracles
  - gtest=1.17
  - gmock=1.17
  - benchmark=1
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - transformers=5.17
  - accelerate=1
  - grpcio-tools=1.78
  - grpcurl=1.9
  - pytest=9
  - pytest-xdist=3
  # Linters
  - clang-tools=22.1
  - buildifier=8.5
  - buf=1.66
  - ruff=0.16
  - mypy=1.20
  - pip
  - pip:
      - peft==0.22.0
