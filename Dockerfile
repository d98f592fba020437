# docker build -t diffpolicy . && docker run --rm -v "$PWD/outputs:/diffpolicy/outputs" diffpolicy
# The image holds the CPU build of PyTorch. For a GPU, build with --build-arg TORCH=torch==2.13.0 and run with --gpus all.
FROM python:3.11-slim-bookworm

# g++ compiles the fused kernel; OpenCV, which robosuite imports, needs the libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /diffpolicy
ENV PIP_NO_CACHE_DIR=1
ARG TORCH=
RUN python -m venv .venv && if [ -n "$TORCH" ]; then .venv/bin/pip install "$TORCH"; fi
COPY . .
RUN scripts/setup all

ENV PATH=/diffpolicy/.venv/bin:$PATH
CMD ["scripts/train"]
