{{- $name := printf "%s-controller" .Release.Name -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tealway.controllerLabels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.controller.replicas }}
  # The old controllers stay until a new one works, so a broken image leaves somebody in charge.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "tealway.controllerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tealway.controllerLabels" . | nindent 8 }}
      {{- with .Values.controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "tealway.podSpec" (list . .Values.controller (include "tealway.controllerLabels" .)) | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: controller
          image: {{ .Values.controller.image | default (include "tealway.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --release={{ .Release.Name }}
            - --admin=:9090
            {{- with .Values.keys.secret }}
            - --secret={{ . }}
            {{- end }}
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: TEALWAY_POD
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
          ports:
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "tealway.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "tealway.controllerLabels" . | nindent 4 }}
---
# Kubernetes cannot limit `create`, or a list by label, to certain names.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "tealway.controllerLabels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ quote .Release.Name }}], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ quote .Release.Name }}], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ .Release.Name }}-blue, {{ .Release.Name }}-green], verbs: [patch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps, events{{ if not .Values.keys.secret }}, secrets{{ end }}], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}-record], verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "tealway.secret" . | quote }}], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote .Release.Name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "tealway.controllerLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}}
{{- if .Values.disruptionBudgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "tealway.controllerLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tealway.controllerLabels" . | nindent 6 }}
{{- end }}
