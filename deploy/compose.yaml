# A cluster on one machine. See docs/deploy.md.
name: voxmill

x-node: &node
  image: voxmill:cpu
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  pull_policy: build
  user: ${VOXMILL_USER:?set it to the uid:gid that owns the data and the certificates}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  secrets: [cluster.yaml]
  environment:
    DASK_CONFIG: /run/secrets/cluster.yaml
    # Passed on where they are set.
    AWS_ENDPOINT_URL:
    AWS_DEFAULT_REGION:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
  volumes:
    - cache:/cache
    # At the same path as outside, so that the client's paths hold for the workers.
    - type: bind
      source: ${VOXMILL_DATA:?set it to the absolute path of the directory with inputs, store and outputs}
      target: ${VOXMILL_DATA}

services:
  scheduler:
    <<: *node
    command: dask scheduler --host tls://0.0.0.0:8786 --dashboard-address 0.0.0.0:8787
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]

  worker:
    <<: *node
    command: >-
      dask worker tls://scheduler:8786 --nworkers ${VOXMILL_WORKERS:-auto}
      --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]

  gpu-worker:
    <<: *node
    profiles: [gpu]
    image: voxmill:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --resources GPU=1
      --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

secrets:
  cluster.yaml:
    file: ${DASK_CONFIG:?set it to the file that make-certificates.sh wrote}

volumes:
  cache:
