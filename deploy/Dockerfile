# From the root of a dejarun checkout:  docker build -f deploy/Dockerfile -t dejarun .
# docs/deploy.md shows how to add your agent's packages and run it.

FROM python:3.12-slim AS build
ARG EXTRAS=notify
COPY pyproject.toml README.md LICENSE config.yaml /source/
COPY suites /source/suites
COPY canaries /source/canaries
COPY runner /source/runner
RUN python -m venv /opt/dejarun && /opt/dejarun/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim
COPY --from=build /opt/dejarun /opt/dejarun
ENV PATH=/opt/dejarun/bin:$PATH
RUN useradd --uid 1000 dejarun && install -d -o dejarun /srv/dejarun
USER dejarun
WORKDIR /srv/dejarun
EXPOSE 8470
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8470/healthz', timeout=10)"]
ENTRYPOINT ["dejarun"]
CMD ["serve"]
