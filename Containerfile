# The image of the CSI shim and the controller. The agent runs on the node, from its package.
# `make image` builds the same layout without Docker, for the machine's own architecture.
#
#   docker buildx build -f Containerfile --platform linux/amd64,linux/arm64 -t IMAGE --push .

# With musl the programs are static, so the image needs nothing else.
FROM rust:1-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package blockagent-csi --package blockagent-controller

FROM scratch
COPY LICENSE /LICENSE
COPY --from=build /source/target/release/blockagent-csi /blockagent-csi
COPY --from=build /source/target/release/blockagent-controller /blockagent-controller
USER 19788:19788
ENTRYPOINT ["/blockagent-csi"]
