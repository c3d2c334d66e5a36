{{- $it := dict "root" . "part" "cache-service" "own" .Values.cacheService "store" (include "prefixgate.store" .) "tls" .Values.tls.internal.secretName }}
{{- $_ := set $it "watched" (and $it.store (include "prefixgate.watchedSecret" .)) }}
{{- $external := .Values.redis.external }}
{{- include "prefixgate.workload" $it }}
      containers:
        - {{ include "prefixgate.container" $it | indent 10 | trim }}
          command: [prefixgate, cache-service]
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9092}
          env:
            {{- if $external.urlSecret.name }}
            {{- include "prefixgate.fromSecret" (list "PREFIXGATE_REDIS_URL" $external.urlSecret.name $external.urlSecret.key) | nindent 12 }}
            {{- else }}
            {{- include "prefixgate.fromSecret" (list "REDIS_PASSWORD" (include "prefixgate.credentials" .) "redis-password") | nindent 12 }}
            - name: PREFIXGATE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ include "prefixgate.host" (list . "redis") }}:6379
            {{- end }}
            {{- if $it.store }}
            {{- include "prefixgate.tenantsEnv" $it | nindent 12 }}
            {{- end }}
            {{- include "prefixgate.env" $it | nindent 12 }}
          {{- include "prefixgate.probes" $it | nindent 10 }}
          volumeMounts:
            {{- include "prefixgate.mounts" $it | nindent 12 }}
            {{- if $it.store }}
            {{- include "prefixgate.tenantsMounts" $it | nindent 12 }}
            {{- end }}
            {{- if $external.tlsSecret }}
            - {name: redis-tls, mountPath: /etc/prefixgate/redis, readOnly: true}
            {{- end }}
      volumes:
        {{- include "prefixgate.volumes" $it | nindent 8 }}
        {{- if $it.store }}
        {{- include "prefixgate.tenantsVolumes" $it | nindent 8 }}
        {{- end }}
        {{- with $external.tlsSecret }}
        - name: redis-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  clusterIP: None  # Its name resolves to every pod, and callers keep a channel to each.
  selector:
    {{- include "prefixgate.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
    - {name: metrics, port: 9092, targetPort: metrics}
