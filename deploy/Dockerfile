# The build context is dist/, where `./run package` leaves its archive:
#
#   ./run package               && docker build -f deploy/Dockerfile --target cpu  -t loraplex:cpu  dist
#   ./run package --config=cuda && docker build -f deploy/Dockerfile --target cuda -t loraplex:cuda dist

# The archive needs only glibc.
ARG BASE=debian:13-slim

FROM ${BASE} AS base
RUN groupadd --gid 65532 loraplex \
 && useradd --uid 65532 --gid 65532 --create-home --home-dir /cache loraplex
ENV PATH=/opt/loraplex/bin:${PATH} HF_HOME=/cache
USER 65532:65532
EXPOSE 8000 50051
ENTRYPOINT ["/opt/loraplex/bin/loraplex"]
CMD ["--help"]

FROM base AS cuda
ADD loraplex-cuda-x86_64.tar.gz /opt/loraplex/
# The archive holds the CUDA runtime. The driver comes from the host: NVIDIA's container toolkit
# reads the first variable, and some device plug-ins mount the driver at the second.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM base AS cpu
ADD loraplex-cpu-x86_64.tar.gz /opt/loraplex/
