# Blue and green with kubectl alone. Set the image and the public URL, then:
#
#   ssh-keygen -t ed25519 -N '' -f host_key
#   kubectl create secret generic tealway-keys --from-file=host_key --from-file=authorized_keys
#   kubectl create -f blue-green.yaml
#
# Upgrade the idle colour, then flip:
#
#   kubectl set image deployment/tealway-green server=IMAGE
#   kubectl rollout status deployment/tealway-green
#   kubectl patch service tealway -p '{"spec":{"selector":{"colour":"green"}}}'
#
# Applying this file again puts back its images and its colour. The chart has no such trap.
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
# For visitors.
apiVersion: v1
kind: Service
metadata: {name: tealway}
spec:
  selector: {app: tealway, colour: blue}
  ports: [{name: http, port: 80, targetPort: 8080}]
---
# Its SRV records list both colours, for the servers and for agents: `--server tealway-peers.NAMESPACE`.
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
metadata: {name: tealway-blue}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: tealway, colour: blue}}
  template:
    metadata: {labels: {app: tealway, colour: blue}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Above the hour for which a stopping server finishes its streams.
      terminationGracePeriodSeconds: 3605
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: tealway:0.1.0
          args: [server, --colour=blue]
          envFrom: [{configMapRef: {name: tealway}}]
          readinessProbe: {httpGet: {path: /readyz, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: keys, mountPath: /etc/tealway}]
      volumes: [{name: keys, secret: {secretName: tealway-keys}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: tealway-green}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: tealway, colour: green}}
  template:
    metadata: {labels: {app: tealway, colour: green}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Above the hour for which a stopping server finishes its streams.
      terminationGracePeriodSeconds: 3605
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: tealway:0.1.0
          args: [server, --colour=green]
          envFrom: [{configMapRef: {name: tealway}}]
          readinessProbe: {httpGet: {path: /readyz, port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 100m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: keys, mountPath: /etc/tealway}]
      volumes: [{name: keys, secret: {secretName: tealway-keys}}]
