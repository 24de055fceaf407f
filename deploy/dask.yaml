# Dask's settings for a voxmill cluster. make-certificates.sh adds the certificates to a copy.
distributed:
  scheduler:
    # Preloads are inline, so that a process without voxmill starts and `voxmill doctor` reports it.
    preload:
      - &clear-tls-errors |
        # make-certificates.sh inserts voxmill/cluster/tls_errors.py here.
      # The dashboard has no login, so it serves no page that shows paths, logs or exceptions.
      - |
        import contextlib
        with contextlib.suppress(ImportError):
            from voxmill.cluster.dashboard import dask_setup
    http:
      routes: [distributed.http.scheduler.prometheus, distributed.http.health, distributed.http.statics]
    # A worker without a heartbeat is restarted after one to two times this long.
    worker-ttl: 60s
    # Dask queues all dependents of a task on its worker, and by default spreads them after 1 s.
    work-stealing-interval: 100ms
  nanny:
    preload: [*clear-tls-errors]
    pre-spawn-environ:
      # Tasks are the unit of parallelism, so libraries get one thread each.
      OMP_NUM_THREADS: 1
      ZARR_CODEC_PIPELINE__MAX_WORKERS: 1
      MKL_NUM_THREADS: 1
      OPENBLAS_NUM_THREADS: 1
      ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS: 1
      # Dask's own setting makes glibc fetch fresh pages for every array over 128 kB.
      MALLOC_MMAP_THRESHOLD_: 8388608
      MALLOC_TRIM_THRESHOLD_: 33554432
      MALLOC_ARENA_MAX: 2
  worker:
    preload: [*clear-tls-errors]
    profile:
      enabled: false
  comm:
    default-scheme: tls
    require-encryption: true
