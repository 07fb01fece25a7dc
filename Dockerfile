FROM python:3.11-slim

# The sandbox for a model's code. docs/code.md has the options with which Docker lets it start.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*

RUN useradd --create-home --uid 1000 kleash \
    && install -d -o kleash -g kleash /runs /models /secrets /tmp/ray

# For GPUs, build with an empty TORCH_INDEX, which takes pip's default, the CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /opt/kleash/
RUN pip install --no-cache-dir -c /opt/kleash/constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY . /opt/kleash
RUN pip install --no-cache-dir -c /opt/kleash/constraints.txt /opt/kleash

USER kleash
# With this file in its HOME, Ray's head does not probe the clouds' metadata addresses.
RUN echo '{}' > /home/kleash/ray_bootstrap_config.yaml
WORKDIR /
CMD ["kleash", "--help"]
