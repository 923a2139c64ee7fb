# Google Kubernetes Engine: three passthrough Network Load Balancers, based on backend services.
service:
  type: LoadBalancer
  spec: &spec
    # Keeps visitors' addresses.
    externalTrafficPolicy: Local
  annotations: &annotations
    cloud.google.com/l4-rbs: enabled

colours:
  type: LoadBalancer
  spec: *spec
  annotations: *annotations

rollout:
  # The load balancer must see the new colour's nodes pass their health checks before the old ones fail.
  overlap: 1m

server:
  # A failover has no overlap, so a drained node must leave the load balancer another target.
  replicas: 2
  # The cluster autoscaler waits ten minutes for a pod, and no longer.
  drainSeconds: 590
  settings:
    drain-quiet: 30s
