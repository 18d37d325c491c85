# From the clone's root: docker build -f deploy/docker/cuda.Dockerfile -t tidemill:cuda .
# torch's wheels bring the CUDA libraries, and the NVIDIA Container Toolkit brings the driver.

FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/tidemill
ENV PATH=/opt/tidemill/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install torch==2.13.0
COPY . /source
# torch pins the Triton that it was built with.
RUN sed -i '/^triton==/d' /source/constraints.txt \
    && pip install --constraint /source/constraints.txt torch==2.13.0 "/source[cuda,vision]"

FROM python:3.11-slim-bookworm
# Triton compiles its launchers with a C compiler at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --uid 10001 --create-home --home-dir /data tidemill
COPY --from=build /opt/tidemill /opt/tidemill
# Models and compiled kernels go to /data, so the rest may be read-only.
ENV PATH=/opt/tidemill/bin:$PATH \
    HOME=/data \
    HF_HOME=/data/huggingface \
    NUMBA_CACHE_DIR=/data/numba \
    TIDEMILL_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tidemill", "serve"]
