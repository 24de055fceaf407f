# For Dask's operator. It needs the secret voxmill-tls and the claim voxmill-data (ReadWriteMany),
# and takes AWS_* variables from the secret voxmill-s3 if there is one. See docs/deploy.md.
apiVersion: v1
kind: List
items:
  - apiVersion: kubernetes.dask.org/v1
    kind: DaskCluster
    metadata: {name: voxmill}
    spec:
      worker:
        replicas: 2
        spec: &pod
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: tls, secret: {secretName: voxmill-tls}}
            - {name: data, persistentVolumeClaim: {claimName: voxmill-data}}
            - {name: cache, emptyDir: {}}
          containers:
            - &container
              name: worker
              # Load the image on the nodes, or push it and put your registry in front.
              image: voxmill:cpu
              imagePullPolicy: IfNotPresent
              # The address that the operator would give is tcp://.
              args: [dask, worker, "tls://voxmill-scheduler:8786", --name, $(DASK_WORKER_NAME),
                     --nthreads, "4", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
              resources:
                limits: {cpu: "4", memory: 8Gi}
              env:
                - {name: DASK_CONFIG, value: /run/voxmill/cluster.yaml}
              envFrom:
                - secretRef: {name: voxmill-s3, optional: true}
              volumeMounts:
                - {name: tls, mountPath: /run/voxmill, readOnly: true}
                - {name: data, mountPath: /data}
                - {name: cache, mountPath: /cache}
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
      scheduler:
        spec:
          <<: *pod
          containers:
            - <<: *container
              name: scheduler
              # The dashboard has no login, so only `kubectl port-forward` reaches it.
              args: [dask, scheduler, --host, "tls://0.0.0.0:8786",
                     --dashboard-address, "127.0.0.1:8787"]
              resources:
                limits: {cpu: "2", memory: 4Gi}
            # To scale down, the operator first asks the dashboard's port, and gives up unless
            # something answers. This serves an empty folder, so it goes on to remove pods itself.
            - name: no-dashboard
              image: voxmill:cpu
              args: [python, -m, http.server, "8788", --bind, 0.0.0.0, --directory, /srv]
              resources:
                limits: {cpu: 100m, memory: 64Mi}
              securityContext: *unprivileged
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: voxmill, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786}
            - {name: http-dashboard, protocol: TCP, port: 8788}

  - apiVersion: kubernetes.dask.org/v1
    kind: DaskWorkerGroup
    metadata: {name: voxmill-gpu}
    spec:
      cluster: voxmill
      worker:
        replicas: 1
        spec:
          <<: *pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *container
              image: voxmill:cuda
              args: [dask, worker, "tls://voxmill-scheduler:8786", --name, $(DASK_WORKER_NAME),
                     --nthreads, "1", --resources, GPU=1,
                     --no-dashboard, --dashboard-address, "127.0.0.1:0"]
              resources:
                limits: {cpu: "2", memory: 16Gi, nvidia.com/gpu: "1"}

  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: voxmill}
    spec:
      podSelector: &cluster
        matchLabels: {dask.org/cluster-name: voxmill}
      policyTypes: [Ingress]
      ingress:
        - from: [podSelector: *cluster]
        - from:
            - podSelector:
                matchLabels: {voxmill/client: "true"}
          ports: [port: 8786]
        - from:
            - namespaceSelector: {}
              podSelector:
                matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
          ports: [port: 8788]
