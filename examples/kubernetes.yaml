# Plain replicas. The caller carries each episode's state, so any pod answers any step.
#   kubectl create secret generic rlexport --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rlexport
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: rlexport}
  template:
    metadata:
      labels: {app: rlexport}
    spec:
      # Or the Service below would give every pod RLEXPORT_PORT=tcp://10.0.0.1:80, the variable of --port.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # More than --drain, --timeout for running requests, and a recording's flush.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rlexport
          image: registry.example.com/rlexport:0.1.0  # Build the Dockerfile, and push it to your registry.
          args: [serve, /models, --host, 0.0.0.0, --port, "8000", --log-format, json]
          env:
            - name: RLEXPORT_API_KEY
              valueFrom:
                secretKeyRef: {name: rlexport, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # Loading comes before listening, and may take 2 minutes.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:  # Fails while there is no model, and from SIGTERM on.
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}  # The CPU limit sets the number of threads.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models  # Your own claim, which several nodes can read: NAME/VERSION/ for each artifact.
          persistentVolumeClaim: {claimName: rlexport-models, readOnly: true}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: rlexport
spec:
  selector: {app: rlexport}
  ports:
    - {name: http, port: 80, targetPort: http}
