# Two replicas of an agent that publish port 80 of the Service `web` in their own namespace. They follow
# its endpoints themselves, so that rolling `web` fails no request. Set the image and the server, then:
#
#   ssh-keygen -t ed25519 -N '' -f key      # key.pub goes in the servers' authorized keys
#   kubectl create secret generic tealway-agent --from-file=key --from-literal=host-key=SHA256:…
#   kubectl apply -f agent.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: tealway-agent}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: tealway-agent}}
  template:
    metadata: {labels: {app: tealway-agent}}
    spec:
      serviceAccountName: tealway-agent
      enableServiceLinks: false
      # Above the hour for which a stopping agent finishes its streams.
      terminationGracePeriodSeconds: 3605
      securityContext: {runAsNonRoot: true, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: agent
          image: tealway:0.1.0
          args:
            - agent
            - --server=t.example.com
            - --key=/etc/tealway/key
            - --state-dir=/var/lib/tealway
            - --admin=:9090
            - web=k8s://$(NAMESPACE)/web:80
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}
            - name: TEALWAY_HOST_KEY
              valueFrom: {secretKeyRef: {name: tealway-agent, key: host-key}}
          ports: [{name: admin, containerPort: 9090}]
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 20m, memory: 32Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/tealway}
            - {name: state, mountPath: /var/lib/tealway}
      volumes:
        - {name: key, secret: {secretName: tealway-agent}}
        - {name: state, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tealway-agent}
---
# What a k8s:// origin needs, in the origin's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tealway-agent}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tealway-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tealway-agent}
subjects: [{kind: ServiceAccount, name: tealway-agent}]
