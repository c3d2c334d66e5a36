{{- $tls := .Values.tls.gateway.secretName }}
{{- $it := dict "root" . "part" "gateway" "own" (deepCopy .Values.gateway) "tls" $tls "database" (include "prefixgate.databaseEnv" .) }}
{{- $_ := set $it "watched" (include "prefixgate.watchedSecret" .) }}
{{- include "prefixgate.readModels" $it }}
{{- include "prefixgate.joinModels" $it }}
{{- $_ = set $it.own "image" (merge ($it.own.image | default dict) .Values.image) }}
{{- /* A new gateway may have to wait until an old worker has drained, and its successor has started. */}}
{{- range $it.models }}
{{- $_ := set $it "waitSeconds" (max $it.waitSeconds (add (mul 2 .own.drainSeconds) .own.startupSeconds)) }}
{{- end }}
{{- $templates := include "prefixgate.chatTemplates" $it.models }}
{{- if $templates }}
{{- /* A gateway reads its templates at start, so an edit must replace the pods. */}}
{{- $_ := set $it.own "podAnnotations" (merge (dict "checksum/chat-templates" (sha256sum $templates)) ($it.own.podAnnotations | default dict)) }}
{{- end }}
{{- with .Values.database.url }}
{{- $_ := set $it.own "podAnnotations" (merge (dict "checksum/database" (sha256sum .)) ($it.own.podAnnotations | default dict)) }}
{{- end }}
{{- $journal := include "prefixgate.journal" . }}
{{- include "prefixgate.readGateways" $it }}
{{- range $workload := $it.workloads }}
{{- with $ }}
---
{{ include "prefixgate.workload" (merge (dict "workload" $workload) $it) }}
      containers:
        - {{ include "prefixgate.container" $it | indent 10 | trim }}
          command: [prefixgate, gateway]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9091}
          {{- include "prefixgate.envWithPins" $it | nindent 10 }}
            {{- include "prefixgate.fromSecret" (list "PREFIXGATE_SECRET" (include "prefixgate.credentials" .) "secret") | nindent 12 }}
            {{- with $it.database }}
            {{- . | nindent 12 }}
            # A folder for each release, so that no gateway adopts a journal of another database.
            - {name: PREFIXGATE_STATE_DIR, value: /state/{{ include "prefixgate.name" $ }}}
            {{- end }}
            {{- include "prefixgate.options" $it.options | trim | nindent 12 }}
            {{- if $tls }}
            - {name: PREFIXGATE_TLS_CERT, value: /etc/prefixgate/tls/tls.crt}
            - {name: PREFIXGATE_TLS_KEY, value: /etc/prefixgate/tls/tls.key}
            {{- end }}
            {{- include "prefixgate.modelEnv" $it | nindent 12 }}
            {{- include "prefixgate.env" $it | nindent 12 }}
          {{- include "prefixgate.probes" $it | nindent 10 }}
          {{- with .Values.gateway.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          volumeMounts:
            {{- include "prefixgate.mounts" $it | nindent 12 }}
            {{- include "prefixgate.modelMounts" $it | nindent 12 }}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/prefixgate/tls, readOnly: true}
            {{- end }}
            {{- if $templates }}
            - {name: chat-templates, mountPath: /etc/prefixgate/chat-templates, readOnly: true}
            {{- end }}
            {{- if $journal }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if .Values.database.tlsSecret }}
            - {name: database-tls, mountPath: /etc/prefixgate/database, readOnly: true}
            {{- end }}
      volumes:
        {{- include "prefixgate.volumes" $it | nindent 8 }}
        {{- include "prefixgate.modelVolumes" $it | nindent 8 }}
        {{- with $tls }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $templates }}
        - name: chat-templates
          configMap: {name: {{ include "prefixgate.name" . }}-chat-templates}
        {{- end }}
        {{- with .Values.database.tlsSecret }}
        - name: database-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if and $journal (eq $workload.kind "Deployment") }}
        - name: state
          {{- if eq $journal "shared" }}
          persistentVolumeClaim: {claimName: {{ quote .Values.database.journal.existingClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
  {{- with .Values.gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "prefixgate.selector" $it | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.gateway.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "https" (empty $tls) }}
    - name: http
      port: {{ .Values.gateway.service.httpPort }}
      targetPort: http
      appProtocol: {{ ternary "http" "https" (empty $tls) }}
---
# For Prometheus. It is apart from the callers' Service, which may face the internet.
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixgate.metadata" (dict "root" . "part" "gateway" "suffix" "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "prefixgate.selector" $it | nindent 4 }}
  ports:
    - {name: metrics, port: 9091, targetPort: metrics}
