# One Deployment with a rolling update, and one address for visitors and agents. A stopping server sends
# its agents to a new one, and the servers relay to each other meanwhile. Set the image and the public URL, then:
#
#   ssh-keygen -t ed25519 -N '' -f host_key
#   kubectl create secret generic tealway-keys --from-file=host_key --from-file=authorized_keys
#   kubectl apply -f single.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: tealway}
data:
  TEALWAY_PUBLIC_URL: http://tealway.localhost:8080
  TEALWAY_HOST_KEY: /etc/tealway/host_key
  TEALWAY_AUTHORIZED_KEYS: /etc/tealway/authorized_keys
  TEALWAY_ADMIN: ":9090"
  TEALWAY_PEERS: tealway-peers
---
# For visitors, and for agents: `--server tealway.NAMESPACE:2222`.
apiVersion: v1
kind: Service
metadata: {name: tealway}
spec:
  selector: {app: tealway}
  ports: [{name: http, port: 80, targetPort: 8080}, {name: ssh, port: 2222}]
---
apiVersion: v1
kind: Service
metadata: {name: tealway-peers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: tealway}
  ports: [{name: tealway, port: 2222}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tealway}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: tealway}}
  template:
    metadata: {labels: {app: tealway}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Above the hour for which a stopping server finishes its streams.
      terminationGracePeriodSeconds: 3605
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: tealway:0.1.0
          args: [server]
          envFrom: [{configMapRef: {name: tealway}}]
          readinessProbe: {httpGet: {path: /readyz, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: keys, mountPath: /etc/tealway}]
      volumes: [{name: keys, secret: {secretName: tealway-keys}}]
