# From the repository's root:
#   docker build -f deploy/Dockerfile -t tensortap .                      collector, relay and CLI
#   docker build -f deploy/Dockerfile -t tensortap-demo --target demo .   with PyTorch, for the demo
# To try it without tokens, with a private Redis:
#   docker run --rm -p 127.0.0.1:4317-4318:4317-4318 -e TENSORTAP_INSECURE=true \
#       -v tensortap:/var/lib/tensortap tensortap
# The demo's image takes several GB. Workers use neither: install tensortap[gpu] in their own.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY proto proto
COPY agent agent
COPY collector collector
RUN python -m venv /opt/tensortap \
    && /opt/tensortap/bin/pip install -c constraints.txt ".[collector]"

FROM build AS build-demo
RUN /opt/tensortap/bin/pip install -c constraints.txt ".[demo]"

FROM ${BASE} AS runtime
# curl probes a relay that listens only on loopback. redis-server is for a collector with no Redis.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tensortap \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tensortap --shell /usr/sbin/nologin tensortap \
    && install -d -o 10001 -g 10001 /var/lib/tensortap
ENV PATH=/opt/tensortap/bin:$PATH XDG_DATA_HOME=/var/lib
WORKDIR /var/lib/tensortap
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
ENTRYPOINT ["tensortap"]

FROM runtime AS demo
COPY --from=build-demo /opt/tensortap /opt/tensortap
CMD ["demo"]

FROM runtime AS collector
COPY --from=build /opt/tensortap /opt/tensortap
EXPOSE 4317 4318
# On these addresses it starts only with TENSORTAP_INGEST_TOKEN, or TENSORTAP_INSECURE=true.
CMD ["collector", "--grpc=0.0.0.0:4317", "--http=0.0.0.0:4318"]
