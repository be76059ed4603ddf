# The image of the CSI shim. The agent runs on the node, from its package.
#
#   docker buildx build -f Containerfile --platform linux/amd64,linux/arm64 -t IMAGE --push .

# With musl the program is static, so the image needs nothing else.
FROM rust:1-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package blockagent-csi

FROM scratch
COPY LICENSE /LICENSE
COPY --from=build /source/target/release/blockagent-csi /blockagent-csi
USER 19788:19788
ENTRYPOINT ["/blockagent-csi"]
