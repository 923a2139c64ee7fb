{{- if .Values.tls.issuer.name }}
{{- $domain := include "tealway.domain" . -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tealway.labels" . | nindent 4 }}
spec:
  secretName: {{ .Release.Name }}-tls
  issuerRef: {{- omit .Values.tls.issuer "extraNames" | toYaml | nindent 4 }}
  dnsNames: {{- concat (list $domain (printf "*.%s" $domain)) .Values.tls.issuer.extraNames | toYaml | nindent 4 }}
{{- end }}
