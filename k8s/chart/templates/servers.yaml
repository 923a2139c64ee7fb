{{- $server := .Values.server }}
{{- $certificates := include "tealway.tlsSecrets" . | splitList " " | compact -}}
# The controller makes each colour's Deployment from this. A change to `template` is an upgrade,
# so nothing in it depends on the chart's version.
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tealway.labels" . | nindent 4 }}
  annotations:
    tealway/replicas: {{ int $server.replicas | quote }}
    tealway/auto-switch: {{ quote .Values.rollout.autoSwitch }}
    tealway/allow-missing: {{ int .Values.rollout.allowMissing | quote }}
    tealway/overlap: {{ quote .Values.rollout.overlap }}
    tealway/failover-after: {{ quote .Values.rollout.failoverAfter }}
    {{- with .Values.rollout.retiredAgeLimit }}
    tealway/retired-age-limit: {{ quote . }}
    {{- end }}
template:
  metadata:
    labels: {{- merge (include "tealway.serverLabels" . | fromYaml) $server.podLabels | toYaml | nindent 6 }}
    {{- with $server.podAnnotations }}
    annotations: {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    {{- include "tealway.podSpec" (list . $server (printf "%s\nstate: live" (include "tealway.serverLabels" .))) | nindent 4 }}
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: {{ add $server.drainSeconds 5 }}
    containers:
      - name: server
        image: {{ include "tealway.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
          - server
          - --public-url={{ .Values.publicUrl }}
          - --http=:8080
          - --ssh=:2222
          - --admin=:9090
          - --admin-token-file=/etc/tealway/keys/admin_token
          {{- range .Values.keys.hostKeys }}
          - --host-key=/etc/tealway/keys/{{ . }}
          {{- end }}
          - --authorized-keys=/etc/tealway/grants/authorized_keys
          - --peers={{ .Release.Name }}-peers
          - --spool-dir=/var/spool/tealway
          - --drain-timeout={{ int $server.drainSeconds }}s
          {{- if $certificates }}
          - --https=:8443
          {{- end }}
          {{- range $index, $_ := $certificates }}
          - --tls-cert=/etc/tealway/tls-{{ $index }}/tls.crt
          - --tls-key=/etc/tealway/tls-{{ $index }}/tls.key
          {{- end }}
          {{- range $colour := list "blue" "green" }}
          {{- with include "tealway.colourHost" (list $ $colour) }}
          - --advertise={{ $colour }}={{ . }}:{{ include "tealway.colourPort" (list $ $colour "ssh") }}
          {{- if $certificates }}
          - --advertise={{ $colour }}=tls://{{ . }}:{{ include "tealway.colourPort" (list $ $colour "https") }}
          {{- end }}
          {{- end }}
          {{- end }}
          {{- range $flag, $setting := $server.settings }}
          {{- range kindIs "slice" $setting | ternary $setting (list $setting) }}
          {{- if kindIs "string" . }}
          - {{ printf "--%s=%s" $flag . | quote }}
          {{- else if not (kindIs "bool" .) }}
          - --{{ $flag }}={{ toJson . }}
          {{- else if . }}
          - --{{ $flag }}
          {{- end }}
          {{- end }}
          {{- end }}
          {{- range $server.extraArgs }}
          - {{ quote . }}
          {{- end }}
        env:
          - name: TEALWAY_COLOUR
            valueFrom: {fieldRef: {apiVersion: v1, fieldPath: "metadata.labels['colour']"}}
          {{- with $server.extraEnv }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
        ports:
          - {name: http, containerPort: 8080}
          {{- if $certificates }}
          - {name: https, containerPort: 8443}
          {{- end }}
          - {name: ssh, containerPort: 2222}
          - {name: admin, containerPort: 9090}
          {{- range .Values.tcpPorts }}
          - {name: tcp-{{ int . }}, containerPort: {{ int . }}}
          {{- end }}
        readinessProbe:
          httpGet: {path: /readyz, port: admin}
          {{- toYaml $server.readinessProbe | nindent 10 }}
        livenessProbe:
          httpGet: {path: /healthz, port: admin}
          # A frozen server cannot drain, so it is not given the time to.
          terminationGracePeriodSeconds: 5
          {{- toYaml $server.livenessProbe | nindent 10 }}
        resources: {{- toYaml $server.resources | nindent 10 }}
        {{- include "tealway.containerSecurity" . | nindent 8 }}
        # Whole folders, because the kubelet never updates a subPath.
        volumeMounts:
          - {name: keys, mountPath: /etc/tealway/keys, readOnly: true}
          - {name: grants, mountPath: /etc/tealway/grants, readOnly: true}
          - {name: spool, mountPath: /var/spool/tealway}
          {{- range $index, $_ := $certificates }}
          - {name: tls-{{ $index }}, mountPath: /etc/tealway/tls-{{ $index }}, readOnly: true}
          {{- end }}
          {{- with $server.extraVolumeMounts }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
    volumes:
      - name: keys
        secret: {secretName: {{ include "tealway.secret" . | quote }}, defaultMode: 288} # 0440
      - name: grants
        configMap: {name: {{ .Values.authorizedKeysConfigMap | default (printf "%s-authorized-keys" .Release.Name) | quote }}}
      - name: spool
        emptyDir: {sizeLimit: {{ quote $server.spoolSize }}}
      {{- range $index, $secret := $certificates }}
      - name: tls-{{ $index }}
        secret: {secretName: {{ quote $secret }}, defaultMode: 288}
      {{- end }}
      {{- with $server.extraVolumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- if not .Values.authorizedKeysConfigMap }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-authorized-keys
  labels: {{- include "tealway.labels" . | nindent 4 }}
data:
  authorized_keys: {{ quote .Values.authorizedKeys }}
{{- else if .Values.authorizedKeys }}
{{- fail "authorizedKeys would be ignored, because authorizedKeysConfigMap is set; remove one of them" }}
{{- end }}
{{- if .Values.disruptionBudgets }}
---
# Retired pods are left out: a node drain gives them the grace period, and no longer.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tealway.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tealway.serverLabels" . | nindent 6 }}
      state: live
{{- end }}
