# Values for the prometheus-adapter chart: the metric that Boxwright's autoscaler reads.
# It is the mean time that a request waited over the last two minutes, at a pod's slowest model or ensemble step.
# A request waits in Triton's queue, and for slow work in Boxwright's own, so the two are added.
rules:
  custom:
    - seriesQuery: nv_inference_queue_duration_us{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name:
        matches: ^nv_inference_queue_duration_us$
        as: boxwright_queue_milliseconds
      metricsQuery: >-
        (
          max by (<<.GroupBy>>) (
            rate(nv_inference_queue_duration_us{<<.LabelMatchers>>}[2m])
            / clamp_min(rate(nv_inference_request_success{<<.LabelMatchers>>}[2m]), 0.001)
          )
          + max by (<<.GroupBy>>) (
            rate(boxwright_queue_microseconds_total{<<.LabelMatchers>>}[2m])
            / clamp_min(rate(boxwright_images_total{<<.LabelMatchers>>}[2m]), 0.001)
          )
        ) / 1000
