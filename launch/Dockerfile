# The image for gke.sh. Build it from the repository root. The base image provides gcloud, to copy the cache and data.
FROM gcr.io/google.com/cloudsdktool/google-cloud-cli:slim
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml setup.py README.md /source/
COPY noisy_sed /source/noisy_sed
COPY configs /source/configs
WORKDIR /app
COPY launch launch
# Extras besides tpu and gcs, as in --build-arg=EXTRAS=tfds-audio.
ARG EXTRAS
RUN UV_NO_CACHE=1 bash launch/host/worker.sh install --package=/source ${EXTRAS:+"--extras=$EXTRAS"}
