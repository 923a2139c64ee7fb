{{- if .Values.externalDns.enabled }}
{{- $services := dict "_tealway" "ssh" }}
{{- if include "tealway.tlsSecrets" . }}{{ $_ := set $services "_tealway-tls" "https" }}{{ end -}}
# ExternalDNS takes the address records from the Services' annotations.
apiVersion: externaldns.k8s.io/v1alpha1
kind: DNSEndpoint
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tealway.labels" . | nindent 4 }}
spec:
  endpoints:
    {{- range $service, $port := $services }}
    - dnsName: {{ $service }}._tcp.{{ include "tealway.domain" $ }}
      recordType: SRV
      recordTTL: {{ int $.Values.externalDns.ttl }}
      targets:
        {{- range $colour := list "blue" "green" }}
        {{- $mend := printf "externalDns: %s has no name to publish; set colours.type to LoadBalancer, or colours.%s.host" $colour $colour }}
        - 0 0 {{ include "tealway.colourPort" (list $ $colour $port) }} {{ include "tealway.colourHost" (list $ $colour) | required $mend }}.
        {{- end }}
    {{- end }}
{{- end }}
