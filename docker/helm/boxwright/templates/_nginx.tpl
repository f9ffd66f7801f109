{{- define "boxwright.nginx" -}}
{{- $servers := printf "%s-servers.%s.svc.%s" .Release.Name .Release.Namespace .Values.balancer.clusterDomain -}}
# `auto` would count the node's cores, not the pod's.
worker_processes 2;
worker_shutdown_timeout 30s;
pid /tmp/nginx.pid;
error_log stderr;
events { worker_connections 4096; }

http {
    access_log off;
    {{- range list "client_body" "proxy" "fastcgi" "uwsgi" "scgi" }}
    {{ . }}_temp_path /tmp/{{ . }};
    {{- end }}
    resolver {{ .Values.balancer.resolver }} valid=2s;
    # The server has its own limits, and says which one a request passed.
    client_max_body_size 0;
    client_body_buffer_size 1m;
    keepalive_requests 1000000;
    {{- range $name, $port := dict "http" 8000 "grpc" 8001 }}

    upstream {{ $name }}_servers {
        zone {{ $name }}_servers 256k;
        least_conn;
        server {{ $servers }}:{{ $port }} resolve;
        keepalive 256;
    }
    {{- end }}

    # Inference changes nothing, so a request may be sent again although it is a POST.
    server {
        listen 8000;
        location / {
            proxy_pass http://http_servers;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_connect_timeout 2s;
            proxy_next_upstream error timeout non_idempotent;
            proxy_next_upstream_tries 2;
        }
    }

    server {
        listen 8001;
        http2 on;
        http2_max_concurrent_streams 1024;
        location / {
            grpc_pass grpc://grpc_servers;
            grpc_connect_timeout 2s;
            grpc_next_upstream error timeout non_idempotent;
            grpc_next_upstream_tries 2;
        }
    }
}
{{- end }}
