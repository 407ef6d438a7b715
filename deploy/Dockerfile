# From the repository's root:
#   docker build -f deploy/Dockerfile -t sluicegate .
#   docker build -f deploy/Dockerfile -t sluicegate:with-model --target with-model .

# Named in full, since Buildah and Podman may have no default registry.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && deploy/rootfs.sh target/release/sluicegate /rootfs

FROM build AS download
RUN deploy/fetch-model.sh target/release/sluicegate /models

FROM scratch AS plain
COPY --from=build /rootfs /
USER 65532:65532
EXPOSE 8080 8081
ENTRYPOINT ["/usr/local/bin/sluicegate"]
CMD ["serve", "--policy", "/etc/sluicegate/policy.yaml"]

# With the semantic cache's default model, so that it needs no download and nowhere to write.
FROM plain AS with-model
COPY --from=download /models /models
ENV HF_HUB_CACHE=/models HF_HUB_OFFLINE=1

FROM plain
