{{- if not .Values.redis.external.urlSecret.name }}
{{- $it := dict "root" . "part" "redis" "own" .Values.redis }}
{{- include "prefixgate.workload" $it }}
      containers:
        - {{ include "prefixgate.container" $it | indent 10 | trim }}
          command: [redis-server]
          args:
            - --requirepass
            - $(REDIS_PASSWORD)
            - --maxmemory
            - {{ quote .Values.redis.maxMemory }}
            - --maxmemory-policy
            - noeviction
            - --save
            - ""
          ports:
            - {name: redis, containerPort: 6379}
          env:
            {{- include "prefixgate.fromSecret" (list "REDIS_PASSWORD" (include "prefixgate.credentials" .) "redis-password") | nindent 12 }}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          # The kernel accepts connections for a frozen server. Any answer passes, even a refusal.
          livenessProbe:
            exec: {command: [redis-cli, ping]}
            timeoutSeconds: 5
            {{- include "prefixgate.liveness" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "prefixgate.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "prefixgate.selector" $it | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
